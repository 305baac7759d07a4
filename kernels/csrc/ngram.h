// Drafts from text that has been seen before.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <tuple>
#include <vector>

namespace specdecode {

struct TreeLimits {
  int depth, nodes, min_breadth, max_breadth;
  float min_probability;
};

// Tokens, parents and probabilities of the nodes below the root, which is node 0.
using NgramTree = std::tuple<std::vector<int32_t>, std::vector<int>, std::vector<float>>;

// The last `capacity` tokens of some texts, in a ring. Hash chains lead from an n-gram to the
// places where it ended, newest first. A lookup follows a fixed number of links, and overwriting
// the ring is all the eviction there is, so no cost grows with the corpus.
class NgramIndex {
 public:
  NgramIndex(int64_t capacity, int min_window, int max_window);

  // Starts a text. It matches only texts of the same owner.
  void begin(uint64_t owner);
  void extend(const std::vector<int32_t>& tokens);
  // Continues the current text, from what followed its last tokens here and in `corpus`.
  NgramTree propose(const NgramIndex* corpus, const TreeLimits& limits) const;

 private:
  struct Match {
    const NgramIndex* index;
    int64_t next;  // the place after the matched tokens
    int length;
  };
  // calloc leaves a large index's pages untouched until they are used.
  template <class T> using Zeroed = std::unique_ptr<T[], decltype(&std::free)>;
  template <class T> static Zeroed<T> zeroed(size_t count);

  int64_t oldest() const { return end_ > capacity_ ? end_ - capacity_ : 0; }
  int64_t cell(int64_t place) const { return place & (cells_ - 1); }
  int32_t at(int64_t place) const { return tokens_[cell(place)]; }
  void push(int32_t token);
  size_t bucket(size_t order, const NgramIndex& text) const;
  void find(const NgramIndex& text, std::vector<Match>& matches) const;
  int32_t continuation(const Match& match, int depth) const;

  int64_t capacity_;
  int min_window_, max_window_;
  std::vector<int> orders_;  // the n-gram lengths that have chains
  int64_t cells_ = 1;        // of the ring and of each hash table: a power of two
  Zeroed<int32_t> tokens_;
  Zeroed<uint64_t> owners_;
  // Places are stored as their low 32 bits. A stale one is harmless: every match is compared.
  Zeroed<uint32_t> newest_, earlier_;
  int64_t end_ = 0, text_start_ = 0;
  uint64_t owner_ = 0;
};

}  // namespace specdecode
