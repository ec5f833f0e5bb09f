// The epilogue (see core/epilogue.h) on vectors.
#pragma once

#include <memory>
#include <vector>

#include "core/epilogue.h"
#include "cpu/common/activation.h"

namespace mbaops::cpu {

template <class A>
void upcast(Parameter parameter, int64_t count, A* values) {
  with_storage<A>(parameter.dtype, [&]<class T>(T) {
    convert(static_cast<const T*>(parameter.data), values, count);
  });
}

// The first `count` values in the accumulator's type, or zeros where the parameter is absent. The
// result is padded, so that a whole vector can be loaded at any of them.
template <class A>
std::vector<A> upcast(Parameter parameter, int64_t count) {
  std::vector<A> values(count + kLanes<A>);
  if (parameter.data) upcast(parameter, count, values.data());
  return values;
}

// The epilogue of one vector of sums, held in registers. The mean is subtracted first, so that a
// large one costs no digits.
template <class A>
struct VectorEpilogue {
  Vec<A> mean, scale, bias, slope;
  Activation activation;

  MBAOPS_INLINE Vec<A> normalise(Vec<A> sum) const { return (sum - mean) * scale + bias; }
  MBAOPS_INLINE Vec<A> activate(Vec<A> x) const { return cpu::activate(activation, x, slope); }

  MBAOPS_INLINE Vec<A> operator()(Vec<A> sum) const { return activate(normalise(sum)); }
  MBAOPS_INLINE Vec<A> operator()(Vec<A> sum, Vec<A> residual) const {
    return activate(normalise(sum) + residual);
  }
};

// The epilogue of all channels, as act((sum - mean) * scale + bias + residual). It is a view that
// is cheap to copy. An absent array is null.
template <class A>
struct EpilogueView {
  const A *mean = nullptr, *scale = nullptr, *bias = nullptr, *slope = nullptr;
  Activation activation = Activation::none;

  bool is_identity() const { return !scale && !bias && activation == Activation::none; }

  // For NHWC: one channel in each lane, from channel c on. Only `count` channels are read.
  MBAOPS_INLINE VectorEpilogue<A> lanes(int64_t c, int64_t count = kLanes<A>) const {
    return gather([&](const A* array) MBAOPS_LAMBDA { return load(array + c, count); });
  }

  // For NCHW: channel c in every lane.
  MBAOPS_INLINE VectorEpilogue<A> broadcast(int64_t c) const {
    return gather([&](const A* array) MBAOPS_LAMBDA { return splat(array[c]); });
  }

  // The epilogue of the channels from c on.
  EpilogueView from(int64_t c) const {
    auto skip = [c](const A* array) { return array ? array + c : nullptr; };
    return {skip(mean), skip(scale), skip(bias), skip(slope), activation};
  }

 private:
  template <class Read>
  MBAOPS_INLINE VectorEpilogue<A> gather(Read read) const {
    return {mean ? read(mean) : Vec<A>{}, scale ? read(scale) : splat<A>(1),
            bias ? read(bias) : Vec<A>{}, slope ? read(slope) : Vec<A>{}, activation};
  }
};

// The view of an Epilogue, made once for each call of an op. Arrays that already have the type A
// are read in place; one allocation holds the scale of a norm and the arrays that are upcast.
template <class A>
class PreparedEpilogue : public EpilogueView<A> {
 public:
  PreparedEpilogue(const Epilogue& given, int64_t channels) {
    auto slot = [&](int index) {
      if (!storage_) storage_.reset(new A[6 * channels]);
      return storage_.get() + index * channels;
    };
    auto read = [&](Parameter array, int index) -> const A* {
      if (!array.data || bytes_of(array.dtype) == sizeof(A)) {
        return static_cast<const A*>(array.data);
      }
      upcast(array, channels, slot(index));
      return slot(index);
    };
    this->mean = read(given.mean, 0);
    this->scale = read(given.weight, 1);
    this->bias = read(given.bias, 2);
    this->slope = read(given.slope, 3);
    this->activation = given.activation;
    if (const A* variance = read(given.variance, 4)) {
      A* const scale = slot(5);
      for (int64_t c = 0; c < channels; c += kLanes<A>) {
        const Vec<A> deviation = sqrt(load(variance + c, channels - c) + static_cast<A>(given.eps));
        store(scale + c, this->lanes(c, channels - c).scale * (1 / deviation), channels - c);
      }
      this->scale = scale;
    }
  }

 private:
  std::unique_ptr<A[]> storage_;
};

}  // namespace mbaops::cpu
