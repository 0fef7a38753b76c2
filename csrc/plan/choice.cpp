#include "plan/choice.h"

#include <algorithm>

#include "core/debug.h"

namespace approx {
namespace {

struct Key {
  Shape shape;
  Spec spec;
  Device device;
  Kernel kernel;
  int rank;

  bool operator==(const Key&) const = default;
};

// The cache is direct-mapped: a key that collides replaces the one in its slot.
constexpr int kSlotBits = 9;

size_t slot_of(const Key& key) {
  const Shape& s = key.shape;
  uint64_t hash = 0;
  for (const int64_t part : {s.groups, s.rows, s.columns, s.channels, s.taps, key.spec.largest}) {
    hash = (hash + part) * 0x9e3779b97f4a7c15U;
  }
  return hash >> (64 - kSlotBits);
}

}  // namespace

Choice choose(const Shape& shape, const Spec& spec, const Device& device, Kernel kernel) {
  thread_local std::vector<std::pair<Key, Choice>> cache(size_t{1} << kSlotBits);
  const Key key{shape, spec, device, kernel, limits.plan_rank};
  auto& [cached_key, choice] = cache[slot_of(key)];
  if (choice.candidates == 0 || cached_key != key) {
    const auto plans = rank_plans(shape, spec, device, kernel);
    const int count = static_cast<int>(plans.size());
    choice = {plans[std::min(key.rank, count - 1)], count};
    cached_key = key;
  }
  return choice;
}

}  // namespace approx
