// out = softmax(q k' / sqrt(width)) v for each head, without ever holding a head's whole scores.
//
// Keys and values are packed a block at a time, and the softmax is kept up to date as the blocks
// pass. A task owns a range of one head's queries in the forward pass. In the backward pass it
// owns a range of the keys, and meets one range of the queries in each round, so that no two tasks
// add to one gradient at once. The matrix products limit the speed.
#include "core/attention.h"

#include <numeric>

#include "cpu/gemm/gemm.h"

namespace mbaops::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class Data>
struct Plan : Attention {
  static constexpr bool kBackward = std::is_same_v<Data, AttentionBackward>;

  Plan(const Attention& problem, const Data& tensors, int64_t most_keys, int64_t threads)
      : Attention(problem),
        data(tensors),
        channels(heads * width),
        parts(std::min(threads / std::gcd(batch * heads, threads),
                       ceil_div(std::min(queries, kBackward ? keys : queries), 64))),
        key_block(even_split(ceil_div(keys, kBackward ? parts : 1), most_keys, kPanel)),
        score_stride(key_block + 16),
        scale(1 / std::sqrt(static_cast<float>(width))) {}

  int64_t tasks() const { return batch * heads * parts; }
  int64_t work() const { return batch * heads * queries * keys * ceil_div(width, kFloats); }

  // The offsets of a head's first query and first key; `head` counts across the batch.
  int64_t query_offset(int64_t head) const {
    return head / heads * queries * channels + head % heads * width;
  }
  int64_t key_offset(int64_t head) const {
    return head / heads * keys * 2 * channels + head % heads * width;
  }

  const Data& data;
  int64_t channels, parts, key_block, score_stride;
  int64_t round = 0;  // of the backward pass
  float scale;
};

class Forward {
 public:
  static constexpr int64_t kKeys = 512, kQueries = 2 * kTileRows;

  Forward(const Plan<AttentionForward>& plan, Arena& arena)
      : p_(plan),
        keys_(arena, p_.width, p_.key_block),
        values_(arena, p_.key_block, p_.width),
        scores_(arena.take<float>(kQueries * p_.score_stride)),
        peaks_(arena.take<float>(ceil_div(p_.queries, p_.parts))),
        totals_(arena.take<float>(ceil_div(p_.queries, p_.parts))) {}

  void run(int64_t task) {
    const int64_t head = task / p_.parts, part = task % p_.parts;
    const int64_t first = p_.queries * part / p_.parts;
    const int64_t count = p_.queries * (part + 1) / p_.parts - first;
    const int64_t offset = p_.query_offset(head) + first * p_.channels;
    const Matrix queries{p_.data.query + offset, p_.channels, 1};
    const Matrix key_value{p_.data.key_value + p_.key_offset(head), 2 * p_.channels, 1};
    float* out = p_.data.out + offset;
    std::fill_n(peaks_, count, std::numeric_limits<float>::lowest());
    std::fill_n(totals_, count, 0.f);

    for (int64_t key = 0; key < p_.keys; key += p_.key_block) {
      const int64_t keys = std::min(p_.key_block, p_.keys - key);
      const Panels k = keys_.load(key_value.from(key, 0).transposed(), p_.width, keys);
      const Panels v = values_.load(key_value.from(key, p_.channels), keys, p_.width);
      for (int64_t q = 0; q < count; q += kQueries) {
        const int64_t rows = std::min(kQueries, count - q);
        multiply({rows, round_up(keys, kFloats), p_.width, queries.from(q, 0), k, scores_,
                  p_.score_stride});
        for (int64_t r = 0; r < rows; ++r) {
          const float decay = exponentiate(scores_ + r * p_.score_stride, keys, q + r);
          if (key > 0 && decay != 1) rescale(out + (q + r) * p_.channels, decay);
        }
        multiply({rows, p_.width, keys, Matrix{scores_, p_.score_stride, 1}, v,
                  out + q * p_.channels, p_.channels, key > 0});
      }
    }
    for (int64_t q = 0; q < count; ++q) {
      rescale(out + q * p_.channels, 1 / totals_[q]);
      p_.data.log_sum[head * p_.queries + first + q] = peaks_[q] * p_.scale + std::log(totals_[q]);
    }
  }

 private:
  // Turns a row of scores into weights relative to the query's highest score so far. Returns the
  // factor by which earlier weights shrink.
  float exponentiate(float* scores, int64_t keys, int64_t query) {
    const float scale = p_.scale * kLog2E, before = peaks_[query];
    const int64_t padded = round_up(keys, 2 * kFloats);
    std::fill(scores + keys, scores + padded, -kInfinity);
    Floats even = splat(before), odd = even;
    for (int64_t k = 0; k < padded; k += 2 * kFloats) {
      even = max(load(scores + k), even);
      odd = max(load(scores + k + kFloats), odd);
    }
    const Floats peak = reduce_lanes(max(even, odd), kMax);
    Floats total{};
    for (int64_t k = 0; k < padded; k += 2 * kFloats) {
      const Floats first = exp2((load(scores + k) - peak) * scale);
      const Floats second = exp2((load(scores + k + kFloats) - peak) * scale);
      store(scores + k, first);
      store(scores + k + kFloats, second);
      total += first + second;
    }
    const float decay = exp2((before - peak) * scale)[0];
    peaks_[query] = peak[0];
    totals_[query] = totals_[query] * decay + sum(total);
    return decay;
  }

  void rescale(float* row, float factor) const {
    const int64_t width = p_.width;
    for (int64_t c = 0; c < width; c += kFloats) {
      store(row + c, load(row + c, width - c) * factor, width - c);
    }
  }

  const Plan<AttentionForward>& p_;
  PanelBuffer keys_, values_;
  float *scores_, *peaks_, *totals_;
};

// With weights w and grad_w = grad_out v':  grad_scores = w * (grad_w - rowsum(grad_out * out)).
class Backward {
 public:
  static constexpr int64_t kKeys = 256, kQueries = 96;

  Backward(const Plan<AttentionBackward>& plan, Arena& arena)
      : p_(plan),
        keys_transposed_(arena, p_.width, p_.key_block),
        values_transposed_(arena, p_.width, p_.key_block),
        keys_(arena, p_.key_block, p_.width),
        rows_(arena, kQueries, p_.width),
        weights_(arena.take<float>(kQueries * p_.score_stride)),
        grads_(arena.take<float>(kQueries * p_.score_stride)),
        means_(arena.take<float>(ceil_div(p_.queries, p_.parts))) {}

  void run(int64_t task) {
    const AttentionBackward& d = p_.data;
    const int64_t head = task / p_.parts, part = task % p_.parts;
    const int64_t met = (part + p_.round) % p_.parts;
    const int64_t first_key = p_.keys * part / p_.parts, end_key = p_.keys * (part + 1) / p_.parts;
    const int64_t first = p_.queries * met / p_.parts;
    const int64_t count = p_.queries * (met + 1) / p_.parts - first;
    const int64_t width = p_.width, channels = p_.channels, stride = p_.score_stride;
    const int64_t offset = p_.query_offset(head) + first * channels;
    const int64_t query_block = even_split(count, kQueries, kTileRows);
    const Matrix queries{d.query + offset, channels, 1}, grad_out{d.grad_out + offset, channels, 1};
    const Matrix key_value{d.key_value + p_.key_offset(head), 2 * channels, 1};
    const Matrix weights{weights_, stride, 1}, grads{grads_, stride, 1};
    for (int64_t q = 0; q < count; ++q) {
      Floats dot{};
      for (int64_t c = 0, at = offset + q * channels; c < width; c += kFloats) {
        dot += load(d.grad_out + at + c, width - c) * load(d.out + at + c, width - c);
      }
      means_[q] = sum(dot);
    }

    for (int64_t key = first_key; key < end_key; key += p_.key_block) {
      const int64_t keys = std::min(p_.key_block, end_key - key), padded = round_up(keys, kFloats);
      float* grad_keys = d.grad_key_value + p_.key_offset(head) + key * 2 * channels;
      const Matrix key_block = key_value.from(key, 0), value_block = key_value.from(key, channels);
      const Panels k = keys_.load(key_block, keys, width);
      const Panels kt = keys_transposed_.load(key_block.transposed(), width, keys);
      const Panels vt = values_transposed_.load(value_block.transposed(), width, keys);
      for (int64_t q = 0; q < count; q += query_block) {
        const int64_t rows = std::min(query_block, count - q);
        multiply({rows, padded, width, queries.from(q, 0), kt, weights_, stride});
        multiply({rows, padded, width, grad_out.from(q, 0), vt, grads_, stride});
        for (int64_t r = 0; r < rows; ++r) {
          softmax_backward(r, keys, d.log_sum[head * p_.queries + first + q + r], means_[q + r]);
        }
        multiply({keys, width, rows, weights.transposed(),
                  rows_.load(grad_out.from(q, 0), rows, width), grad_keys + channels, 2 * channels,
                  p_.round || q});
        multiply({keys, width, rows, grads.transposed(),
                  rows_.load(queries.from(q, 0), rows, width), grad_keys, 2 * channels,
                  p_.round || q});
        multiply({rows, width, keys, grads, k, d.grad_query + offset + q * channels, channels,
                  p_.round || key > first_key});
      }
    }
  }

 private:
  void softmax_backward(int64_t row, int64_t keys, float log_sum, float mean) {
    float *weights = weights_ + row * p_.score_stride, *grads = grads_ + row * p_.score_stride;
    const float scale = p_.scale;
    for (int64_t k = 0; k < keys; k += kFloats) {
      const Floats weight = exp2(min(splat(0.f), load(weights + k) * scale - log_sum) * kLog2E);
      store(weights + k, weight);
      store(grads + k, weight * (load(grads + k) - mean) * scale);
    }
  }

  const Plan<AttentionBackward>& p_;
  PanelBuffer keys_transposed_, values_transposed_, keys_, rows_;
  float *weights_, *grads_, *means_;
};

}  // namespace
}  // namespace mbaops::cpu

namespace mbaops {

void attention_forward(const Attention& problem, const AttentionForward& data, Device& device) {
  const cpu::Plan plan(problem, data, cpu::Forward::kKeys, device.threads());
  cpu::run_workers<cpu::Forward>(device, plan, plan.tasks(), plan.work());
}

void attention_backward(const Attention& problem, const AttentionBackward& data, Device& device) {
  cpu::Plan plan(problem, data, cpu::Backward::kKeys, device.threads());
  for (; plan.round < plan.parts; ++plan.round) {
    cpu::run_workers<cpu::Backward>(device, plan, plan.tasks(), 2 * plan.work() / plan.parts);
  }
}

}  // namespace mbaops
