/* Firmware that shows examples/stripes.tflite an image of vertical stripes. */
#include <math.h>
#include <stdio.h>
#include "stripes.h"

static int8_t image[STRIPES_IN_IMAGE_COUNT], answer[STRIPES_OUT_PROBABILITIES_COUNT];

int main(void) {
    for (int i = 0; i < STRIPES_IN_IMAGE_COUNT; i++) {
        float brightness = i % 4 < 2 ? 0.0f : 1.0f;
        image[i] = lroundf(brightness / STRIPES_IN_IMAGE_SCALE) + STRIPES_IN_IMAGE_ZERO_POINT;
    }
    if (stripes_run(image, answer)) return 1;
    float vertical = STRIPES_OUT_PROBABILITIES_SCALE * (answer[0] - STRIPES_OUT_PROBABILITIES_ZERO_POINT);
    printf("vertical: %.2f\n", vertical);
    return 0;
}
