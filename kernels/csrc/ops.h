// The arguments of every CPU kernel. Activations are contiguous rows of fp32.
#pragma once

#include <cstdint>

namespace specdecode {

enum class Format { f32, bf16, f16, int8, fp8, e8m0, int4, e2m1, w8a8 };

// The scales of a matrix in fp8, int4 or e2m1, each for one column and `size` inputs.
struct Groups {
  int64_t size;          // a power of two from 16 to 128, and for e2m1 at most 32
  const void* scales;    // [panel][group][column]
  Format format;         // of the scales
  const uint8_t* zeros;  // int4 only, laid out alike; null where every zero point is 8
};

// Weights in the panels of simd/panels.h. A gated panel holds gate outputs, then their up outputs.
struct Matrix {
  void* data;
  Format format;
  int64_t outputs, inputs;
  bool gated;
  float* scales;  // for int8 and w8a8, and optional beside `groups`: one for each panel column
  float* bias;    // optional: one for each panel column
  Groups groups;
};

struct Norm {
  const float* weight;  // null for no norm
  float epsilon;
};

enum class ActivationKind { silu, sigmoid, gelu_tanh, clamped_swiglu };

struct Activation {
  ActivationKind kind;
  float alpha, limit;  // clamped_swiglu only
};

// Rows that may be part of wider ones.
struct Rows {
  const float* data;
  int64_t stride;
};

struct Layout {
  int64_t tokens, sequences, page_size, page_table_width;
  const int64_t *positions, *slots, *ancestors;  // for each token
  const int64_t *query_offsets, *tree_starts;    // for each sequence
  const int64_t* page_table;
};

struct AttentionLayer {
  int64_t index;   // in the cache
  int64_t window;  // 0 for none
  int64_t first;   // the first position that later ones see
  Norm query_norm, key_norm, value_norm;
  const float* sinks;  // optional: for each head, a score that has no value
  bool queries_only;   // an earlier layer has stored the keys and values
  float key_scale, value_scale;  // what an FP8 cache's entries are multiplied by
};

struct Attention {
  int64_t heads, kv_heads, head_dim;
  const float* rotation;  // [position][cosines, then sines]
  int64_t rotated;        // how many channels rotate, from `latent` on
  float scale;
  int64_t latent;  // above 0: a key's first channels are its value
  AttentionLayer layer;
};

// [keys, then values unless they are latent][kv head][slot][head dim]
struct Cache {
  void* data;
  Format format;
  int64_t slots;
};

// Rows that each meet `fan` of a group's matrices.
struct Pairs {
  int64_t tokens, fan;
  const int64_t* members;  // [token][fan]; negative for none
  bool row_per_pair;       // or else a token's pairs share one input row
  const float* weights;    // optional [token][fan]: sums a token's results
};

struct Routing {
  int64_t experts, chosen, groups, kept_groups;
  bool sigmoid, normalize;
  float scale;
  const float* bias;  // optional: counts in the choice, but not in the weight
};

struct Draws {
  const float *temperature, *top_p, *min_p;
  const int64_t *top_k, *stream, *position;
};

// The recurrent layers of a model. See specdecode_kernels/delta/interface.py for the shapes.
struct Delta {
  int64_t key_heads, value_heads, key_dim, value_dim, slots, node_rows;
  const float *convolution, *decay;
  float *matrices, *recent, *nodes;
};

struct DeltaSequence {
  int64_t start, text, rows, source, slot, node_row, save_after, save_slot;
};

struct DeltaBatch {
  int64_t first_layer, layers, tokens, count;
  const DeltaSequence* sequences;
  const int64_t* ancestors;
};

struct Ops {
  int64_t panel_width;
  void (*pack)(const Matrix&, const void* rows, Format rows_format, const float* bias);
  void (*delta_rule)(const Delta&, const DeltaBatch&, const float* x, float* mixed, float* out);
  void (*embed)(const Matrix&, const int64_t* ids, int64_t count, float* out);
  void (*linear)(const Matrix&, const float* x, int64_t rows, Norm, const float* residual,
                 float* out);
  void (*grouped_linear)(const Matrix* members, int64_t count, const float* x, const Pairs&,
                         float* out);
  void (*route)(const float* logits, int64_t rows, const Routing&, int64_t* experts,
                float* weights);
  void (*rms_norm)(const float* x, int64_t rows, int64_t width, Norm, float* out);
  void (*act_and_mul)(Rows gate, Rows up, int64_t rows, int64_t width, Activation, float* out);
  void (*soft_cap)(const float* x, int64_t count, float cap, float* out);
  void (*rotate_and_store)(float* qkv, const Attention&, const Layout&, const Cache&);
  void (*attend)(const float* qkv, const Attention&, const Layout&, const Cache&, float* out);
  void (*choose)(const float* logits, int64_t rows, int64_t vocab, const int32_t* ids,
                 const Draws&, int64_t count, float sharpness, int64_t* tokens,
                 float* probabilities);
};

namespace portable { extern const Ops ops; }
namespace avx2 { extern const Ops ops; }
namespace avx512 { extern const Ops ops; }
namespace avx512vnni { extern const Ops ops; }

}  // namespace specdecode
