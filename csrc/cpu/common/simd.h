// One vector type over the GCC/Clang vector extensions. Each CPU library compiles the same kernels
// with its own instruction set, and intrinsics appear only where the extensions fall short.
//
// `a * b + c` contracts to an FMA, a scalar operand is broadcast, and `a < b ? c : d` selects by
// lane.
#pragma once

#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "core/types.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define MBAOPS_INLINE inline __attribute__((always_inline))
#define MBAOPS_LAMBDA __attribute__((always_inline))
#define MBAOPS_UNROLL _Pragma("GCC unroll 32")

namespace mbaops::cpu {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

constexpr int kCacheLineBytes = 64;

// These two types only store values. They convert to and from float only through load and store.
enum class Half : uint16_t {};
enum class BFloat16 : uint16_t {};

// The type in which T accumulates.
template <class T>
using Acc = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class A, int Bytes>
struct VectorOf {
  typedef A type __attribute__((vector_size(Bytes)));
};
template <class A>
using Vec = typename VectorOf<A, kVectorBytes>::type;
template <class V>
using Element = std::remove_cvref_t<decltype(std::declval<V>()[0])>;
// The integer vector that comparing two Vec<A> gives.
template <class A>
using Mask = Vec<std::conditional_t<sizeof(A) == 8, int64_t, int32_t>>;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(Acc<T>);

// Calls f(T{}) with the element type of `type`.
template <class F>
MBAOPS_INLINE void with_type(DType type, F&& f) {
  switch (type) {
    case DType::f32:
      return f(float{});
    case DType::f64:
      return f(double{});
    case DType::f16:
      return f(Half{});
    case DType::bf16:
      return f(BFloat16{});
  }
}

// Calls f(A{}) with the accumulator type of `type`.
template <class F>
MBAOPS_INLINE void with_accumulator(DType type, F&& f) {
  accumulator(type) == DType::f64 ? f(double{}) : f(float{});
}

// Calls f(T{}) with the element type of `type`, whose accumulator must be A.
template <class A, class F>
MBAOPS_INLINE void with_storage(DType type, F&& f) {
  with_type(type, [&]<class T>(T) MBAOPS_LAMBDA {
    if constexpr (std::is_same_v<Acc<T>, A>) {
      f(T{});
    } else {
      __builtin_trap();
    }
  });
}

// Calls f(std::integral_constant<int, n>) for an n in [1, Max].
template <int Max, class F>
MBAOPS_INLINE void with_count(int64_t n, F&& f) {
  if constexpr (Max > 1) {
    if (n < Max) return with_count<Max - 1>(n, f);
  }
  f(std::integral_constant<int, Max>{});
}

template <class A>
MBAOPS_INLINE Vec<A> splat(A value) {
  return value - Vec<A>{};
}

// Stops the compiler from loading a value again for each instruction that uses it.
template <class V>
MBAOPS_INLINE V in_register(V v) {
#if defined(__x86_64__)
  asm("" : "+v"(v));
#endif
  return v;
}

// Hides a pointer's origin from the compiler, which then advances it by additions and does not keep
// a table of every offset on the stack.
template <class T>
MBAOPS_INLINE T* stepped(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// {0, 1, 2, ...}
template <class A>
MBAOPS_INLINE Mask<A> lane_numbers() {
  return []<int... I>(std::integer_sequence<int, I...>) {
    return Mask<A>{I...};
  }(std::make_integer_sequence<int, kLanes<A>>{});
}

namespace detail {

using Bits16 = VectorOf<uint16_t, kVectorBytes / 2>::type;
using Bits32 = Vec<uint32_t>;

MBAOPS_INLINE Bits32 widen(Bits16 v) {
#if defined(__AVX512F__)
  return (Bits32)_mm512_cvtepu16_epi32((__m256i)v);
#elif defined(__AVX2__)
  return (Bits32)_mm256_cvtepu16_epi32((__m128i)v);
#else
  return __builtin_convertvector(v, Bits32);
#endif
}

MBAOPS_INLINE Bits16 narrow(Bits32 v) {
#if defined(__AVX512F__)
  return (Bits16)_mm512_cvtepi32_epi16((__m512i)v);
#elif defined(__AVX2__)
  return (Bits16)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)v),
                                  _mm256_extracti128_si256((__m256i)v, 1));
#else
  return __builtin_convertvector(v, Bits16);
#endif
}

MBAOPS_INLINE Vec<float> decode(Bits16 v, BFloat16) { return (Vec<float>)(widen(v) << 16); }

MBAOPS_INLINE Bits16 encode(Vec<float> v, BFloat16) {
  const Bits32 bits = (Bits32)v;
  const Bits32 nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return narrow(v == v ? nearest_even : Bits32{} + 0x7fc0);
}

MBAOPS_INLINE Vec<float> decode(Bits16 v, Half) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)v);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)v);
#elif defined(__aarch64__)
  return (Vec<float>)vcvt_f32_f16((float16x4_t)v);
#else
  // Scaling by 2^112 rebiases the exponent, of subnormals too.
  const Bits32 bits = widen(v);
  const Vec<float> size = (Vec<float>)((bits & 0x7fff) << 13) * 0x1p112f;
  const Bits32 special = (Bits32)(size >= 65536.f) & 0x7f800000;
  return (Vec<float>)((Bits32)size | special | (bits & 0x8000) << 16);
#endif
}

MBAOPS_INLINE Bits16 encode(Vec<float> v, Half) {
#if defined(__AVX512F__)
  return (Bits16)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Bits16)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  return (Bits16)vcvt_f16_f32((float32x4_t)v);
#else
  // Adding 0.5 rounds a value below 2^-14 to a multiple of 2^-24, the subnormals' step.
  const Bits32 bits = (Bits32)v & 0x7fffffff;
  const Vec<float> size = (Vec<float>)bits;
  const Bits32 normal = (bits - (112 << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
  Bits32 half = size < 0x1p-14f ? (Bits32)(size + 0.5f) - 0x3f000000 : normal;
  half = size >= 65536.f ? Bits32{} + 0x7c00 : half;
  return narrow((v == v ? half : Bits32{} + 0x7e00) | (((Bits32)v >> 16) & 0x8000));
#endif
}

// The register that holds kLanes<T> values as they are stored.
template <class T>
using Stored = std::conditional_t<sizeof(T) == 2, Bits16, Vec<Acc<T>>>;

template <class T>
MBAOPS_INLINE Vec<Acc<T>> from_stored(Stored<T> v) {
  if constexpr (sizeof(T) == 2) {
    return decode(v, T{});
  } else {
    return v;
  }
}

template <class T>
MBAOPS_INLINE Stored<T> to_stored(Vec<Acc<T>> v) {
  if constexpr (sizeof(T) == 2) {
    return encode(v, T{});
  } else {
    return v;
  }
}

}  // namespace detail

// Loads kLanes<T> values from any address, upcast to Acc<T>.
template <class T>
MBAOPS_INLINE Vec<Acc<T>> load(const T* p) {
  detail::Stored<T> v;
  std::memcpy(&v, p, sizeof v);
  return detail::from_stored<T>(v);
}

template <class T>
MBAOPS_INLINE void store(T* p, Vec<Acc<T>> value) {
  const detail::Stored<T> v = detail::to_stored<T>(value);
  std::memcpy(p, &v, sizeof v);
}

// Loads min(n, kLanes<T>) values, n >= 0, and touches no others. The other lanes are zero.
template <class T>
MBAOPS_INLINE Vec<Acc<T>> load(const T* p, int64_t n) {
  if (n >= kLanes<T>) return load(p);
#if defined(__AVX512F__)
  const unsigned mask = (1u << n) - 1;
  if constexpr (sizeof(T) == 8) return _mm512_maskz_loadu_pd(mask, p);
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps(mask, p);
  if constexpr (sizeof(T) == 2)
    return detail::from_stored<T>((detail::Bits16)_mm256_maskz_loadu_epi16(mask, p));
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4)
    return _mm256_maskload_ps(p, (__m256i)(lane_numbers<T>() < static_cast<int>(n)));
#endif
  detail::Stored<T> v{};
  MBAOPS_UNROLL
  for (int i = 0; i < kLanes<T> - 1; ++i) {
    if (i < n) v[i] = static_cast<Element<detail::Stored<T>>>(p[i]);
  }
  return detail::from_stored<T>(v);
}

// Stores min(n, kLanes<T>) values, n >= 0, and touches no others.
template <class T>
MBAOPS_INLINE void store(T* p, Vec<Acc<T>> value, int64_t n) {
  if (n >= kLanes<T>) return store(p, value);
  const detail::Stored<T> v = detail::to_stored<T>(value);
#if defined(__AVX512F__)
  const unsigned mask = (1u << n) - 1;
  if constexpr (sizeof(T) == 8) _mm512_mask_storeu_pd(p, mask, v);
  if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(p, mask, v);
  if constexpr (sizeof(T) == 2) _mm256_mask_storeu_epi16(p, mask, (__m256i)v);
#else
  // AVX2's masked store is slower than this on AMD processors.
  MBAOPS_UNROLL
  for (int i = 0; i < kLanes<T> - 1; ++i) {
    if (i < n) p[i] = static_cast<T>(v[i]);
  }
#endif
}

template <class T>
MBAOPS_INLINE Acc<T> load_scalar(const T* p) {
  if constexpr (sizeof(T) == 2) {
    return load(p, 1)[0];
  } else {
    return *p;
  }
}

template <class T>
MBAOPS_INLINE void store_scalar(T* p, Acc<T> value) {
  if constexpr (sizeof(T) == 2) {
    store(p, splat(value), 1);
  } else {
    *p = value;
  }
}

// Calls f(i, n) for each vector of `count` values, where i is its first value and n its length. The
// whole vectors get a constant n, so their loads and stores need no mask.
template <class T, class F>
MBAOPS_INLINE void for_vectors(int64_t count, F&& f) {
  int64_t i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) f(i, kLanes<T>);
  if (i < count) f(i, count - i);
}

// Copies values, converting between a storage type and its accumulator.
template <class From, class To>
MBAOPS_INLINE void convert(const From* from, To* to, int64_t count) {
  for_vectors<From>(
      count, [&](int64_t i, int64_t n) MBAOPS_LAMBDA { store(to + i, load(from + i, n), n); });
}

// Zeroes all but the first n lanes, 0 <= n <= kLanes.
template <class V>
MBAOPS_INLINE V keep_first(V v, int n) {
  return lane_numbers<Element<V>>() < n ? v : V{};
}

// Lane i of the result is lane pick(i) of a followed by b. `pick` is a captureless lambda.
template <class V, class Pick>
MBAOPS_INLINE V shuffle(V a, V b, Pick) {
  return [&]<int... I>(std::integer_sequence<int, I...>) MBAOPS_LAMBDA {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, Pick{}(I)...);
#else
    constexpr Mask<Element<V>> lanes{Pick{}(I)...};
    return __builtin_shuffle(a, b, lanes);
#endif
  }(std::make_integer_sequence<int, sizeof(V) / sizeof(Element<V>)>{});
}

// Returns the first (Part 0) or second (Part 1) half of {a0, b0, a1, b1, ...}.
template <int Part, class V>
MBAOPS_INLINE V zip(V a, V b) {
  constexpr int L = kLanes<Element<V>>;
  return shuffle(a, b, [](int i) { return Part * L / 2 + i / 2 + i % 2 * L; });
}

// The even (0) or odd (1) lanes of a followed by b.
template <int Phase, class V>
MBAOPS_INLINE V unzip(V a, V b) {
  return shuffle(a, b, [](int i) { return 2 * i + Phase; });
}

// Shuffles are cheapest where they move whole groups of 16 bytes, or stay within those groups.
template <class V>
constexpr int kGroupLanes = 16 / sizeof(Element<V>);

// Transposes a square of kLanes vectors in place. It swaps ever smaller blocks of groups, and then
// interleaves within the groups.
template <class V, int Block = kLanes<Element<V>> / 2>
MBAOPS_INLINE void transpose(V* rows) {
  constexpr int L = kLanes<Element<V>>, G = kGroupLanes<V>;
  constexpr auto first = [](int i) {
    return Block < G ? i / G * G + i % G / 2 + i % 2 * L : i & Block ? L + i - Block : i;
  };
  MBAOPS_UNROLL
  for (int r = 0; r < L; ++r) {
    if (r & Block) continue;
    const V a = rows[r], b = rows[r + Block];
    rows[r] = shuffle(a, b, first);
    rows[r + Block] =
        shuffle(a, b, [](int i) { return decltype(first){}(i) + (Block < G ? G / 2 : Block); });
  }
  if constexpr (Block > 1) transpose<V, Block / 2>(rows);
}

// Combines all lanes with op(a, b), in a fixed order, and returns the result in every lane.
template <class V, class Op, int Step = kLanes<Element<V>> / 2>
MBAOPS_INLINE V reduce_lanes(V v, Op op) {
  v = op(v, shuffle(v, v, [](int i) { return i ^ Step; }));
  if constexpr (Step > 1) v = reduce_lanes<V, Op, Step / 2>(v, op);
  return v;
}

template <class V>
MBAOPS_INLINE Element<V> sum(V v) {
  return reduce_lanes(v, [](V a, V b) MBAOPS_LAMBDA { return a + b; })[0];
}

// Lane i of the result is the sum of the lanes of vectors[First + i], where Span is kLanes. Only
// Count vectors exist, and the lanes past them are zero.
template <int First, int Span, int Count, class V>
MBAOPS_INLINE V lane_sums(const V* vectors) {
  if constexpr (First >= Count) {
    return V{};
  } else if constexpr (Span == 1) {
    return vectors[First];
  } else {
    const V a = lane_sums<First, Span / 2, Count>(vectors);
    const V b = lane_sums<First + Span / 2, Span / 2, Count>(vectors);
    // The first steps add neighbouring lanes, and the later ones neighbouring groups.
    constexpr int L = kLanes<Element<V>>, G = kGroupLanes<V>;
    constexpr int kNext = Span <= G ? 1 : G;
    constexpr auto even = [](int i) {
      return Span <= G ? i / G * G + 2 * i % G + i % G / (G / 2) * L : i / G * 2 * G + i % G;
    };
    return shuffle(a, b, even) + shuffle(a, b, [](int i) { return decltype(even){}(i) + kNext; });
  }
}

// max and min give b where either operand is NaN, so data whose NaNs must survive goes second.
template <class V>
MBAOPS_INLINE V max(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm256_max_ps(a, b);
#endif
  return a > b ? a : b;
}
template <class V>
MBAOPS_INLINE V min(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm512_min_ps(a, b);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm256_min_ps(a, b);
#endif
  return a < b ? a : b;
}

// The op for reduce_lanes that finds the highest lane.
constexpr auto kMax = [](auto a, auto b) MBAOPS_LAMBDA { return max(a, b); };

template <class V>
MBAOPS_INLINE V sqrt(V v) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm512_sqrt_ps(v);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm256_sqrt_ps(v);
#endif
  for (int i = 0; i < kLanes<Element<V>>; ++i) v[i] = std::sqrt(v[i]);
  return v;
}

constexpr float kLog2E = 1.44269504f;

namespace detail {

// Adding this to a float leaves the nearest integer in the low bits, as a biased exponent.
constexpr float kRounder = 0x1.8p23f + 127;

// Returns 2^(n + unit * r) within 3e-7, given n + kRounder and |unit * r| <= 1/2.
MBAOPS_INLINE Vec<float> power_of_two(Vec<float> shifted, Vec<float> r, double unit) {
  const double u2 = unit * unit, u4 = u2 * u2;
  // Summing the terms in pairs shortens the chain of dependent steps, which limits the speed.
  const Vec<float> high = r * float(0.00132647273 * u4 * unit) + float(0.00967151305 * u4);
  const Vec<float> middle = r * float(0.0555073375 * u2 * unit) + float(0.240222421 * u2);
  const Vec<float> low = r * float(0.693146978 * unit) + 1.f, square = r * r;
  return ((high * square + middle) * square + low) * (Vec<float>)((Bits32)shifted << 23);
}

}  // namespace detail

// Returns 2^x for x < 128. It is zero below -126.5, and keeps NaN.
MBAOPS_INLINE Vec<float> exp2(Vec<float> x) {
  x = max(splat(-127.f), x);
  const Vec<float> shifted = x + detail::kRounder;
  return detail::power_of_two(shifted, x - (shifted - detail::kRounder), 1);
}

// The result is zero below -87.7 and infinite above 88.4. NaN is kept.
// `NeverPositive` is for a softmax: it is faster, and less exact only where the result is tiny.
template <bool NeverPositive = false>
MBAOPS_INLINE Vec<float> exp(Vec<float> x) {
  if constexpr (NeverPositive) return exp2(x * kLog2E);
  x = min(splat(88.7f), max(splat(-88.f), x));
  const Vec<float> shifted = x * kLog2E + detail::kRounder, n = shifted - detail::kRounder;
  // Subtracting n * log(2) in two parts keeps the bits that one rounded product would lose.
  return detail::power_of_two(shifted, x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f, kLog2E);
}

// x must be positive, normal and finite, or else NaN, which is kept.
MBAOPS_INLINE Vec<float> log(Vec<float> x) {
  // x = m * 2^e with m in [sqrt(1/2), sqrt(2)), and log m = 2 atanh((m - 1) / (m + 1)).
  const Mask<float> e = ((Mask<float>)x - 0x3f3504f3) >> 23;
  const Vec<float> m = (Vec<float>)((detail::Bits32)x - ((detail::Bits32)e << 23));
  const Vec<float> t = (m - 1.f) / (m + 1.f), u = t * t;
  const Vec<float> series = (((u * (2 / 9.f) + 2 / 7.f) * u + 2 / 5.f) * u + 2 / 3.f) * u + 2.f;
  return x == x ? series * t + __builtin_convertvector(e, Vec<float>) * 0.693147181f : x;
}

// The double-precision exp and log use longer series. This exp is zero below -708.
template <bool NeverPositive = false>
inline Vec<double> exp(Vec<double> x) {
  const Vec<double> clamped = NeverPositive ? x : min(splat(710.), max(splat(-708.), x));
  const Vec<double> shifted = clamped * 0x1.71547652b82fep0 + 0x1.8p52, n = shifted - 0x1.8p52;
  const Vec<double> r = clamped - n * 0x1.62e42feep-1 - n * 0x1.a39ef35793c76p-33;
  double coefficient = 1 / 6227020800.;  // 1 / 13!
  Vec<double> series = splat(coefficient);
  MBAOPS_UNROLL
  for (int k = 13; k > 2; --k) series = series * r + (coefficient *= k);
  const Vec<double> power = (Vec<double>)(((Vec<uint64_t>)shifted + 1023) << 52);
  return x < -708. ? Vec<double>{} : ((series * r + 1) * r + 1) * power;
}

inline Vec<double> log(Vec<double> x) {
  const Mask<double> e = ((Mask<double>)x - 0x3fe6a09e667f3bcd) >> 52;
  const Vec<double> m = (Vec<double>)((Vec<uint64_t>)x - ((Vec<uint64_t>)e << 52));
  const Vec<double> t = (m - 1) / (m + 1), u = t * t;
  Vec<double> series = splat(2. / 21);
  MBAOPS_UNROLL
  for (int k = 19; k > 0; k -= 2) series = series * u + 2. / k;
  return x == x ? series * t + __builtin_convertvector(e, Vec<double>) * 0x1.62e42fefa39efp-1 : x;
}

}  // namespace mbaops::cpu
