typedef signed char int8; typedef short int16; typedef int int32; typedef long long int64;
typedef unsigned char uint8; typedef unsigned short uint16; typedef unsigned uint32; typedef unsigned long long uint64;
typedef uint16 float16; typedef uint16 bfloat16; typedef float float32; typedef double float64;
#define FN static __device__ __forceinline__
#define ANY template <class T> FN
#if __CUDA_ARCH__ >= 800
template <class T, int N> struct alignas(sizeof(T) * N) Pack { T at[N]; };
#else  // Turing holds its fetches in registers, where the compiler would take halves and bytes apart
template <int Bytes> struct Words { uint32 at[Bytes / 4]; };
template <> struct Words<2> { uint16 at; };
template <class T, int N> union alignas(sizeof(T) * N) Pack { Words<sizeof(T) * N> words; T at[N]; };
#endif
template <class To, class T> FN To bitcast(T x) { To y; memcpy(&y, &x, sizeof y); return y; }
ANY T int_add(T a, T b) { return (uint64)a + (uint64)b; }
ANY T int_sub(T a, T b) { return (uint64)a - (uint64)b; }
ANY T int_mul(T a, T b) { return (uint64)a * (uint64)b; }
ANY T int_neg(T a) { return -(uint64)a; }
ANY T int_abs(T a) { return a < 0 ? int_neg(a) : a; }
ANY T int_div(T a, T b) { return b == 0 ? 0 : b < 0 && b == (T)-1 ? int_neg(a) : a / b; }
ANY T int_mod(T a, T b) { return b == 0 ? a : b < 0 && b == (T)-1 ? 0 : a % b; }
ANY bool inexact(T a, T b) { return b != 0 && int_mod(a, b) != 0 && (a < 0) != (b < 0); }
ANY T int_floordiv(T a, T b) { return int_div(a, b) - inexact(a, b); }
ANY T int_floormod(T a, T b) { return int_mod(a, b) + (inexact(a, b) ? b : 0); }
ANY T int_min(T a, T b) { return a < b ? a : b; }
ANY T int_max(T a, T b) { return a < b ? b : a; }
ANY T int_shl(T a, T b) { return (uint64)b < 8 * sizeof(T) ? (uint64)a << b : 0; }
ANY T int_shr(T a, T b) { return (uint64)b < 8 * sizeof(T) ? a >> b : a < 0 ? -1 : 0; }
ANY T floordiv(T a, T b) { return floor(a / b); }
ANY T floormod(T a, T b) { return a - floor(a / b) * b; }
#if __CUDA_ARCH__ >= 800
FN float minimum(float a, float b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
FN float maximum(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
FN bfloat16 to_bfloat16(float x) { bfloat16 y; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
#else  // Turing lacks those instructions
FN float minimum(float a, float b) { return a != a || b != b ? __uint_as_float(0x7fffffff) : fminf(a, b); }
FN float maximum(float a, float b) { return a != a || b != b ? __uint_as_float(0x7fffffff) : fmaxf(a, b); }
FN bfloat16 to_bfloat16(float x) {
  uint32 bits = __float_as_uint(x);
  return x != x ? 0x7fff : bits + 0x7fff + (bits >> 16 & 1) >> 16;  // to nearest, and to even at a tie
}
#endif
FN double minimum(double a, double b) { return a != a || a < b || (a == b && bitcast<int64>(a) < 0) ? a : b; }
FN double maximum(double a, double b) { return a != a || a > b || (a == b && bitcast<int64>(b) < 0) ? a : b; }
template <class To, class T> FN To saturate(T x, To low, To high, T past) {
  return x != x ? 0 : x <= (T)low ? low : x >= past ? high : (To)x;
}
FN float ex2_approx(float x) { float y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
FN float from_float16(float16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
FN float from_bfloat16(bfloat16 x) { return __uint_as_float((uint32)x << 16); }
FN float16 to_float16(float x) { float16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
#if __CUDA_ARCH__ >= 800
FN void round_float16x2(float16* to, float* x) { asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(*(uint32*)to) : "f"(x[0]), "f"(x[1])); }
FN void round_bfloat16x2(bfloat16* to, float* x) { asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(*(uint32*)to) : "f"(x[0]), "f"(x[1])); }
#else
FN void round_float16x2(float16* to, float* x) { to[0] = to_float16(x[0]), to[1] = to_float16(x[1]); }
FN void round_bfloat16x2(bfloat16* to, float* x) { to[0] = to_bfloat16(x[0]), to[1] = to_bfloat16(x[1]); }
#endif
// Rounding to odd and then to a half type rounds once.
ANY float sticky(float cut, T x) { return __uint_as_float(__float_as_uint(cut) | ((T)cut != x)); }
FN float to_odd(double x) { return sticky(__double2float_rz(x), x); }
FN float to_odd(int64 x) { return sticky(__ll2float_rz(x), x); }
FN float to_odd(uint64 x) { return sticky(__ull2float_rz(x), x); }

struct alignas(64) TensorMap { uint64 opaque[16]; };
FN void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map)); }
// Programmatic dependent launch: wait until the kernel before has ended, and then let the next one be set up. The
// result is never true, but no compiler knows that, so none moves a read-only load above the branch on it.
FN bool await_earlier() {
#if __CUDA_ARCH__ >= 900
  uint32 bytes;
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents; mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes) :: "memory");
  return bytes == 1;
#else
  return false;
#endif
}
FN uint32 shared_address(const void* at) { return __cvta_generic_to_shared(at); }
FN int lane() { int number; asm("mov.u32 %0, %%laneid;" : "=r"(number)); return number & 31; }
// A swizzled tile for wgmma: its address, the bytes between its panels and between its groups of 8 rows, and the mode.
FN uint64 matrix_descriptor(const void* at, uint32 panel) {
  return (shared_address(at) >> 4) + (panel >> 4 << 16) | 1024ull >> 4 << 32 | 1ull << 62;
}
template <int Words, class T> FN void pin(T* at) {
  _Pragma("unroll") for (int i = 0; i < Words; ++i) asm volatile("" : "+r"(((uint32*)at)[i]) :: "memory");
}
template <int Words> FN void pin(float* at) {
  _Pragma("unroll") for (int i = 0; i < Words; ++i) asm volatile("" : "+f"(at[i]) :: "memory");
}
// ptxas 13.0 moves some conversions up to where their operand is written, which for a wgmma's sums is above the wait.
// So a branch that is never taken, as it cannot know, writes them again below the wait.
template <int Words, class T> FN void settle(T* at) {
  uint32 bytes;
  asm volatile("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes) :: "memory");
  if (bytes == 1) {
    _Pragma("unroll") for (int i = 0; i < Words; ++i) {
      uint32 word;
      asm volatile("ld.volatile.shared.b32 %0, [%1];" : "=r"(word) : "r"(bytes - 1));
      at[i] = bitcast<T>(word);
    }
  }
}
FN void mbarrier_init(uint32 at, uint32 count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;" :: "r"(at), "r"(count) : "memory");
}
template <bool Copies> FN void mbarrier_arrive(uint32 at) {
  if (Copies) asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" :: "r"(at) : "memory");
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(at) : "memory");
}
// A wait of 2^33 ns, some 8 seconds, is a deadlock. It ends the launch with an error, where it would hang the card.
FN void mbarrier_wait(uint32 at, uint32 parity) {
  asm volatile(
      "{ .reg .pred p; .reg .u64 start, now;"
      "  mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE; mov.u64 start, %%globaltimer;"
      "  AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;"
      "  mov.u64 now, %%globaltimer; sub.u64 now, now, start; setp.lt.s64 p, now, 8589934592; @p bra AGAIN;"
      "  trap; DONE: }" :: "r"(at), "r"(parity) : "memory");
}
