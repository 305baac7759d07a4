#include "ngram.h"

#include <algorithm>
#include <new>
#include <queue>
#include <stdexcept>

namespace specdecode {
namespace {

constexpr int32_t kBoundary = -1;
constexpr int kLinksFollowed = 16;
constexpr size_t kMatchesPerIndex = 12;  // two indexes' matches must fit one 64-bit set
constexpr size_t kEnoughLongMatches = 3;  // shorter ones weigh next to nothing beside these

// A token that followed some of the matches.
struct Branch {
  int32_t token;
  uint64_t matches = 0;
  float weight = 0, probability = 0;
  int longest = 0, parent = 0, depth = 0;

  bool operator<(const Branch& other) const { return probability < other.probability; }
};

// How likely a match is to go on: about 0.3 after one token and 0.85 after twelve.
float confidence(const Branch& branch) {
  const float evidence = branch.longest + 0.25f * (__builtin_popcountll(branch.matches) - 1);
  return evidence / (evidence + 2.25f);
}

}  // namespace

template <class T> NgramIndex::Zeroed<T> NgramIndex::zeroed(size_t count) {
  Zeroed<T> memory(static_cast<T*>(std::calloc(count, sizeof(T))), std::free);
  if (!memory) throw std::bad_alloc();
  return memory;
}

NgramIndex::NgramIndex(int64_t capacity, int min_window, int max_window)
    : capacity_(capacity), min_window_(min_window), max_window_(max_window),
      tokens_(nullptr, std::free), owners_(nullptr, std::free),
      newest_(nullptr, std::free), earlier_(nullptr, std::free) {
  if (min_window < 1 || max_window < min_window || capacity <= max_window) {
    throw std::invalid_argument("an n-gram index needs 1 <= min_window <= max_window < capacity");
  }
  while (cells_ < capacity) cells_ *= 2;
  for (int order = max_window; order > min_window; order /= 2) orders_.push_back(order);
  orders_.push_back(min_window);
  tokens_ = zeroed<int32_t>(cells_);
  owners_ = zeroed<uint64_t>(cells_);
  newest_ = zeroed<uint32_t>(orders_.size() * cells_);
  earlier_ = zeroed<uint32_t>(orders_.size() * cells_);
  begin(0);
}

void NgramIndex::push(int32_t token) {
  tokens_[cell(end_)] = token;
  owners_[cell(end_)] = owner_;
  ++end_;
}

void NgramIndex::begin(uint64_t owner) {
  owner_ = owner;
  push(kBoundary);
  text_start_ = end_;
}

// The chain for the last `orders_[order]` tokens of `text`.
size_t NgramIndex::bucket(size_t order, const NgramIndex& text) const {
  uint64_t hash = text.owner_;
  for (int back = 1; back <= orders_[order]; ++back) {
    hash = (hash ^ hash >> 29 ^ text.at(text.end_ - back)) * 0x9e3779b97f4a7c15;
  }
  return order * cells_ + cell(hash >> 32);
}

void NgramIndex::extend(const std::vector<int32_t>& tokens) {
  for (const int32_t token : tokens) {
    for (size_t order = 0; order < orders_.size(); ++order) {
      if (end_ - text_start_ < orders_[order]) continue;
      uint32_t& newest = newest_[bucket(order, *this)];
      earlier_[cell(end_) * orders_.size() + order] = newest;
      newest = uint32_t(end_);
    }
    push(token);
  }
}

// Adds the places here that follow the last tokens of `text`, those of long n-grams first.
void NgramIndex::find(const NgramIndex& text, std::vector<Match>& matches) const {
  const size_t first = matches.size();
  const int64_t window = std::min<int64_t>(max_window_, text.end_ - text.text_start_);
  int covered = max_window_ + 1;  // matches this long were on an earlier chain
  for (size_t order = 0; order < orders_.size(); ++order) {
    if (window < orders_[order]) continue;
    uint32_t link = newest_[bucket(order, text)];
    int64_t newer = end_;
    for (int followed = 0; followed < kLinksFollowed; ++followed) {
      const int64_t place = end_ - uint32_t(uint32_t(end_) - link);
      if (place <= oldest() || place >= newer) break;
      newer = place;
      link = earlier_[cell(place) * orders_.size() + order];
      if (owners_[cell(place)] != text.owner_ || at(place) == kBoundary) continue;
      const int64_t longest = std::min(window, place - oldest());
      int length = 0;
      while (length < longest && at(place - 1 - length) == text.at(text.end_ - 1 - length)) ++length;
      if (length < orders_[order] || length >= covered) continue;
      matches.push_back({this, place, length});
      if (matches.size() - first == kMatchesPerIndex) return;
    }
    if (matches.size() >= kEnoughLongMatches && matches.size() > first) return;
    covered = orders_[order];
  }
}

int32_t NgramIndex::continuation(const Match& match, int depth) const {
  const NgramIndex& source = *match.index;
  // A match that runs into the text's own end is a repetition, which goes on with that period.
  if (&source == this && match.next >= text_start_) {
    return at(match.next + depth % (end_ - match.next));
  }
  return match.next + depth < source.end_ ? source.at(match.next + depth) : kBoundary;
}

NgramTree NgramIndex::propose(const NgramIndex* corpus, const TreeLimits& limits) const {
  if (corpus && corpus->orders_ != orders_) {
    throw std::invalid_argument("the corpus was indexed with other match windows");
  }
  std::vector<Match> matches;
  find(*this, matches);
  if (corpus) corpus->find(*this, matches);

  std::priority_queue<Branch> candidates;
  std::vector<Branch> children;
  const auto expand = [&](const Branch& node, int number) {
    children.clear();
    float total = 0;
    int longest = 0;
    for (uint64_t left = node.matches; left; left &= left - 1) {
      const Match& match = matches[__builtin_ctzll(left)];
      const int32_t token = continuation(match, node.depth);
      if (token == kBoundary) continue;
      auto child = std::find_if(children.begin(), children.end(),
                                [&](const Branch& other) { return other.token == token; });
      if (child == children.end()) child = children.insert(child, Branch{token});
      const int length = match.length + node.depth;
      const float weight = float(length) * length * length * length;
      child->matches |= left & -left;
      child->weight += weight;
      child->longest = std::max(child->longest, length);
      total += weight;
      longest = std::max(longest, length);
    }
    for (Branch& child : children) {
      child.probability = node.probability * child.weight / total * confidence(child);
      child.parent = number;
      child.depth = node.depth + 1;
    }
    // Stable, so that the more recent of two equal branches wins.
    std::stable_sort(children.begin(), children.end(),
                     [](const Branch& a, const Branch& b) { return b < a; });
    const int shortfall = std::max(max_window_ - longest, 0);
    const size_t breadth = limits.min_breadth + (limits.max_breadth - limits.min_breadth) *
                                                    shortfall / std::max(max_window_ - min_window_, 1);
    for (size_t rank = 0; rank < std::min(breadth, children.size()); ++rank) {
      if (children[rank].probability >= limits.min_probability) candidates.push(children[rank]);
    }
  };

  NgramTree tree;
  auto& [tokens, parents, probabilities] = tree;
  const uint64_t all = (uint64_t{1} << matches.size()) - 1;
  if (limits.depth > 0) expand(Branch{kBoundary, all, 0, 1}, 0);
  while (!candidates.empty() && int(tokens.size()) < limits.nodes) {
    const Branch node = candidates.top();
    candidates.pop();
    tokens.push_back(node.token);
    parents.push_back(node.parent);
    probabilities.push_back(node.probability);
    if (node.depth < limits.depth) expand(node, tokens.size());
  }
  return tree;
}

}  // namespace specdecode
