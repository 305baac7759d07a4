// Python bindings. Buffers arrive as plain addresses, so nothing here depends on torch and a call
// costs well under a microsecond. specdecode_kernels.cpu checks shapes and keeps buffers alive.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>

#include "ngram.h"
#include "ops.h"
#include "stack.h"
#include "threads.h"
#include "trees.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace specdecode;

namespace {

using Address = uintptr_t;
float* floats(Address address) { return reinterpret_cast<float*>(address); }
int64_t* integers(Address address) { return reinterpret_cast<int64_t*>(address); }

struct MatrixGroup {
  std::vector<Matrix> members;
};

struct Stack {
  std::vector<DenseLayer> layers;
};

// Fastest first.
std::vector<std::tuple<std::string, const Ops*>> instruction_sets() {
  std::vector<std::tuple<std::string, const Ops*>> sets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) sets.emplace_back("avx512vnni", &avx512vnni::ops);
    sets.emplace_back("avx512", &avx512::ops);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    sets.emplace_back("avx2", &avx2::ops);
  }
#endif
  sets.emplace_back("portable", &portable::ops);
  return sets;
}

void require_below(const char* what, const int64_t* values, int64_t count, int64_t limit,
                   int64_t lowest = 0) {
  for (int64_t i = 0; i < count; ++i) {
    if (values[i] >= lowest && values[i] < limit) continue;
    throw std::out_of_range(std::string(what) + " " + std::to_string(values[i]) +
                            " is not in [" + std::to_string(lowest) + ", " +
                            std::to_string(limit) + ")");
  }
}

void require_within(const Delta& delta, const DeltaBatch& batch) {
  for (const DeltaSequence* s = batch.sequences; s < batch.sequences + batch.count; ++s) {
    require_below("start", &s->start, 1, batch.tokens - s->rows + 1);
    require_below("text", &s->text, 1, s->rows + 1, std::max<int64_t>(s->rows - 64, 0));
    require_below("state", &s->source, 1, delta.slots, -1);
    require_below("state", &s->slot, 1, delta.slots);
    require_below("state", &s->save_slot, 1, delta.slots);
    require_below("node row", &s->node_row, 1, delta.node_rows - (s->rows - s->text) + 1);
  }
}

void bind_arguments(nb::module_& m) {
  nb::class_<Delta>(m, "Delta").def(
      "__init__", [](Delta* self, int64_t key_heads, int64_t value_heads, int64_t key_dim,
                     int64_t value_dim, int64_t slots, int64_t node_rows, Address convolution,
                     Address decay, Address matrices, Address recent, Address nodes) {
        *self = {key_heads, value_heads, key_dim, value_dim, slots, node_rows, floats(convolution),
                 floats(decay), floats(matrices), floats(recent), floats(nodes)};
      });

  nb::enum_<Format>(m, "Format")
      .value("f32", Format::f32).value("bf16", Format::bf16)
      .value("f16", Format::f16).value("int8", Format::int8).value("fp8", Format::fp8)
      .value("e8m0", Format::e8m0).value("int4", Format::int4).value("e2m1", Format::e2m1)
      .value("w8a8", Format::w8a8);

  nb::enum_<ActivationKind>(m, "ActivationKind")
      .value("silu", ActivationKind::silu).value("sigmoid", ActivationKind::sigmoid)
      .value("gelu_tanh", ActivationKind::gelu_tanh)
      .value("clamped_swiglu", ActivationKind::clamped_swiglu);

  nb::class_<Groups>(m, "Groups").def(
      "__init__", [](Groups* self, int64_t size, Address scales, Format format, Address zeros) {
        *self = {size, floats(scales), format, reinterpret_cast<const uint8_t*>(zeros)};
      });

  nb::class_<Matrix>(m, "Matrix").def(
      "__init__", [](Matrix* self, Address data, Format format, int64_t outputs, int64_t inputs,
                     bool gated, Address scales, Address bias, const Groups& groups) {
        *self = {floats(data), format, outputs, inputs, gated, floats(scales), floats(bias), groups};
      });

  nb::class_<Attention>(m, "Attention").def(
      "__init__",
      [](Attention* self, int64_t heads, int64_t kv_heads, int64_t head_dim, Address rotation,
         int64_t rotated, float scale, int64_t latent) {
        *self = {heads, kv_heads, head_dim, floats(rotation), rotated, scale, latent, {}};
      });

  nb::class_<MatrixGroup>(m, "MatrixGroup").def(nb::init<std::vector<Matrix>>());

  nb::class_<Norm>(m, "Norm").def("__init__", [](Norm* self, Address weight, float epsilon) {
    *self = {floats(weight), epsilon};
  });

  nb::class_<AttentionLayer>(m, "AttentionLayer").def(
      "__init__", [](AttentionLayer* self, int64_t index, int64_t window, int64_t first,
                     Norm query_norm, Norm key_norm, Norm value_norm, Address sinks,
                     bool queries_only, float key_scale, float value_scale) {
        *self = {index, window, first, query_norm, key_norm, value_norm, floats(sinks),
                 queries_only, key_scale, value_scale};
      });

  nb::class_<DenseLayer>(m, "DenseLayer")
      .def(nb::init<Norm, Norm, Matrix, Matrix, Matrix, Matrix, AttentionLayer>());

  nb::class_<Stack>(m, "Stack").def(nb::init<std::vector<DenseLayer>>());

  // Checked once a batch, so that the layers need not.
  nb::class_<Layout>(m, "Layout").def(
      "__init__", [](Layout* self, int64_t tokens, int64_t sequences, int64_t page_size,
                     int64_t width, Address positions, Address slots, Address ancestors,
                     Address query_offsets, Address tree_starts, Address page_table,
                     int64_t position_limit, int64_t slot_limit) {
        *self = {tokens, sequences, page_size, width, integers(positions), integers(slots),
                 integers(ancestors), integers(query_offsets), integers(tree_starts),
                 integers(page_table)};
        require_below("position", self->positions, tokens, position_limit);
        require_below("position", self->positions, tokens, width * page_size);
        require_below("slot", self->slots, tokens, slot_limit);
        require_below("page", self->page_table, sequences * width, slot_limit / page_size);
      });
}

void bind_ops(nb::module_& m) {
  m.def("instruction_sets", instruction_sets, nb::rv_policy::reference);
  m.def("set_thread_count", set_thread_count);

  nb::class_<Ops>(m, "Ops")
      .def_ro("panel_width", &Ops::panel_width)
      .def("pack",
           [](const Ops& ops, const Matrix& w, Address rows, Format format, Address bias) {
             ops.pack(w, floats(rows), format, floats(bias));
           },
           nb::call_guard<nb::gil_scoped_release>())
      .def("delta_rule",
           [](const Ops& ops, const Delta& delta, int64_t first_layer, int64_t layers,
              int64_t tokens, int64_t count, Address sequences, Address ancestors, Address x,
              Address mixed, Address out) {
             const auto* table = reinterpret_cast<const DeltaSequence*>(sequences);
             const DeltaBatch batch{first_layer, layers, tokens, count, table, integers(ancestors)};
             require_within(delta, batch);
             ops.delta_rule(delta, batch, floats(x), floats(mixed), floats(out));
           })
      .def("embed",
           [](const Ops& ops, const Matrix& w, Address ids, int64_t count, Address out) {
             require_below("token id", integers(ids), count, w.outputs);
             ops.embed(w, integers(ids), count, floats(out));
           })
      .def("linear",
           [](const Ops& ops, const Matrix& w, Address x, int64_t rows, Address norm, float epsilon,
              Address residual, Address out) {
             ops.linear(w, floats(x), rows, {floats(norm), epsilon}, floats(residual), floats(out));
           })
      .def("grouped_linear",
           [](const Ops& ops, const MatrixGroup& group, Address x, int64_t tokens, int64_t fan,
              Address members, bool row_per_pair, Address weights, Address out) {
             const int64_t count = group.members.size();
             require_below("matrix", integers(members), tokens * fan, count, -1);
             ops.grouped_linear(group.members.data(), count, floats(x),
                                {tokens, fan, integers(members), row_per_pair, floats(weights)},
                                floats(out));
           })
      .def("route",
           [](const Ops& ops, Address logits, int64_t rows, int64_t experts, int64_t chosen,
              int64_t groups, int64_t kept_groups, bool sigmoid, bool normalize, float scale,
              Address bias, Address ids, Address weights) {
             ops.route(floats(logits), rows,
                       {experts, chosen, groups, kept_groups, sigmoid, normalize, scale, floats(bias)},
                       integers(ids), floats(weights));
           })
      .def("act_and_mul",
           [](const Ops& ops, Address gate, int64_t gate_stride, Address up, int64_t up_stride,
              int64_t rows, int64_t width, ActivationKind kind, float alpha, float limit,
              Address out) {
             ops.act_and_mul({floats(gate), gate_stride}, {floats(up), up_stride}, rows, width,
                             {kind, alpha, limit}, floats(out));
           })
      .def("soft_cap",
           [](const Ops& ops, Address x, int64_t count, float cap, Address out) {
             ops.soft_cap(floats(x), count, cap, floats(out));
           })
      .def("rms_norm",
           [](const Ops& ops, Address x, int64_t rows, int64_t width, Address norm, float epsilon,
              Address out) {
             ops.rms_norm(floats(x), rows, width, {floats(norm), epsilon}, floats(out));
           })
      .def("attention",
           [](const Ops& ops, Address qkv, Attention attention, const AttentionLayer& layer,
              const Layout& layout, Address cache, Format format, int64_t slots, Address out) {
             attention.layer = layer;
             const Cache pages{floats(cache), format, slots};
             ops.rotate_and_store(floats(qkv), attention, layout, pages);
             ops.attend(floats(qkv), attention, layout, pages, floats(out));
           })
      .def("layers",
           [](const Ops& ops, const Stack& stack, size_t begin, size_t end,
              const Attention& attention, const Layout& layout, Address cache, Format format,
              int64_t slots, int64_t layer_bytes, Address hidden, Address spare) {
             for (size_t i = begin; i < end; ++i) {
               run_layer(ops, stack.layers.at(i), attention, layout, {floats(cache), format, slots},
                         layer_bytes, floats(hidden), floats(spare));
             }
           },
           nb::call_guard<nb::gil_scoped_release>())
      .def("choose",
           [](const Ops& ops, Address logits, int64_t rows, int64_t vocab, Address ids,
              Address cutoffs, Address keys, int64_t count, float sharpness, Address tokens,
              Address probabilities) {
             const float* real = floats(cutoffs);
             const int64_t* whole = integers(keys);
             const Draws draws{real, real + rows, real + 2 * rows,
                               whole, whole + rows, whole + 2 * rows};
             ops.choose(floats(logits), rows, vocab, reinterpret_cast<const int32_t*>(ids), draws,
                        count, sharpness, integers(tokens), floats(probabilities));
           });
}

void bind_ngram(nb::module_& m) {
  nb::class_<NgramIndex>(m, "NgramIndex")
      .def(nb::init<int64_t, int, int>(), "capacity"_a, "min_window"_a, "max_window"_a)
      .def("begin", &NgramIndex::begin, "owner"_a)
      .def("extend", &NgramIndex::extend, "tokens"_a)
      .def("propose",
           [](const NgramIndex& self, const NgramIndex* corpus, int depth, int nodes,
              int min_breadth, int max_breadth, float min_probability) {
             return self.propose(corpus, {depth, nodes, min_breadth, max_breadth, min_probability});
           },
           "corpus"_a.none(), "depth"_a, "nodes"_a, "min_breadth"_a, "max_breadth"_a,
           "min_probability"_a);
}

void bind_trees(nb::module_& m) {
  nb::class_<Trees>(m, "Trees").def(
      "__init__", [](Trees* self, Address tokens, Address parents, Address scores, int64_t count,
                     int64_t size) {
        *self = {integers(tokens), integers(parents), floats(scores), count, size};
      });

  nb::class_<Accepted>(m, "Accepted").def(
      "__init__", [](Accepted* self, Address counts, Address tokens, Address rows, Address sources,
                     Address destinations, int64_t count, int64_t width) {
        *self = {integers(counts), integers(tokens), integers(rows), integers(sources),
                 integers(destinations), count, width};
      });

  m.def("grow_trees",
        [](const Trees& best, Address frontier, int64_t width, Address tokens, Address shares,
           int64_t rows, int64_t fan, const Trees& expanded, Address places, const Trees& grown,
           Address next_frontier) {
          grow_trees(best, integers(frontier), width, {integers(tokens), floats(shares), rows, fan},
                     expanded, integers(places), grown, integers(next_frontier));
        });
  m.def("advance_trees",
        [](const Trees& trees, const Accepted& last, Address rows, const Trees& advanced) {
          require_below("row", integers(rows), trees.count, last.count, -1);
          advance_trees(trees, last, integers(rows), advanced);
        });
  m.def("merge_trees", [](const Trees& first, const Trees& second, Address rows, Address trust,
                          const Trees& merged, Address claims) {
    merge_trees(first, second, integers(rows), floats(trust), merged, floats(claims));
  });
  m.def("prune_trees", [](const Trees& trees, Address prices, Address reach, const Trees& pruned) {
    prune_trees(trees, floats(prices), integers(reach), pruned);
  });
  m.def("lay_out_trees",
        [](Address token_ids, Address positions, Address slots, Address ancestors, Address sources,
           Address query_offsets, Address kv_lengths, Address tree_starts, Address page_table,
           int64_t sequences, int64_t width, int64_t page_size, Address links, const Accepted& last,
           const Trees& trees, int64_t lag) {
          lay_out_trees({integers(token_ids), integers(positions), integers(slots),
                         integers(ancestors), integers(sources), integers(query_offsets),
                         integers(kv_lengths), integers(tree_starts), integers(page_table),
                         sequences, width, page_size},
                        integers(links), last, trees, lag);
        });
  m.def("accept_trees", [](const Trees& trees, Address places, Address drawn, Address slots,
                           int64_t rows, int64_t scratch, const Accepted& accepted) {
    accept_trees(trees, integers(places), integers(drawn), integers(slots), rows, scratch, accepted);
  });
  m.def("compact_cache", [](Address cache, int64_t planes, int64_t slots, int64_t entry_bytes,
                            const Accepted& accepted) {
    require_below("slot", accepted.sources, accepted.count * accepted.width, slots);
    require_below("slot", accepted.destinations, accepted.count * accepted.width, slots);
    compact_cache(reinterpret_cast<char*>(cache), planes, slots, entry_bytes, accepted);
  });
}

}  // namespace

NB_MODULE(_native, m) {
  bind_arguments(m);
  bind_ops(m);
  bind_ngram(m);
  bind_trees(m);
}
