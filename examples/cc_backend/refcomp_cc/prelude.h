/* What the generated functions share. */
#include <float.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <tgmath.h>

_Static_assert(LDBL_MANT_DIG >= 64, "casts need a long double that holds every 64-bit integer");

#define WIDE(x) ((uint64_t)(x)) /* unsigned arithmetic wraps, where signed overflow is undefined */
#define MINUS_ONE(x) ((x) < 0 && (x) == -1)
#define ROUNDED_UP(a, b) ((a) % (b) != 0 && ((a) < 0) != ((b) < 0))

/* The size is a double so that it cannot wrap. */
static void *allocate(double bytes) { return bytes < 0x1p53 ? malloc((size_t)bytes + 1) : NULL; }

static long double saturate(long double x, long double low, long double high) {
    return x != x ? 0 : x < low ? low : x > high ? high : x;
}

/* The value of a 16-bit float that has `fraction` bits after its point. */
static float widen(uint16_t bits, int fraction) {
    int top = 0x7fff >> fraction, exponent = bits >> fraction & top, digits = bits & ((1 << fraction) - 1);
    float size = exponent == top ? (digits ? NAN : INFINITY)
                 : exponent      ? ldexpf(digits + (1 << fraction), exponent - top / 2 - fraction)
                                 : ldexpf(digits, 1 - top / 2 - fraction);
    return bits >> 15 ? -size : size;
}

/* The bits of the nearest such float, with ties to even. */
static uint16_t narrow(long double x, int fraction) {
    int top = 0x7fff >> fraction, sign = signbit(x) ? 0x8000 : 0;
    if (x != x) return 0x7fff;
    long double exponent = fmaxl(logbl(x), 1 - top / 2);
    if (exponent > top / 2) return sign | top << fraction;
    int digits = rintl(ldexpl(fabsl(x), fraction - exponent)); /* a carry goes into the exponent */
    return sign | ((((int)exponent + top / 2 - 1) << fraction) + digits);
}
