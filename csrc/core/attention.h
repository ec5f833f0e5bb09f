// Multi-head attention in fp32 on the CPU:  out = softmax(q k^T / sqrt(width)) v  for each head.
#pragma once

#include "core/types.h"

namespace mbaops {

// All tensors are dense. query and out are (batch, queries, heads, width), key_value is
// (batch, keys, 2, heads, width), and log_sum (batch, heads, queries). No extent is zero.
struct Attention {
  int64_t batch, heads, width, queries, keys;
};

struct AttentionForward {
  const float* query;
  const float* key_value;
  float* out;
  float* log_sum;  // of each softmax's denominator
};

struct AttentionBackward {
  const float* grad_out;
  const float* query;
  const float* key_value;
  const float* out;
  const float* log_sum;
  float* grad_query;
  float* grad_key_value;
};

void attention_forward(const Attention& problem, const AttentionForward& data, Device& device);
void attention_backward(const Attention& problem, const AttentionBackward& data, Device& device);

}  // namespace mbaops
