#include "factor/search.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdlib>
#include <iterator>
#include <random>
#include <utility>

#include "factor/term.h"

namespace approx::factor {
namespace {

using Terms = std::vector<WideTerm>;

// The most that one random trade may add to the cost. More breaks up the sides' common divisors.
constexpr double kHeat = 0.15;

std::optional<Integers> to_integers(const Reals& reals) {
  Integers values{};
  for (int i = 0; i < kCodes; ++i) {
    if (!(std::abs(reals[i]) <= kMaxEntry)) return std::nullopt;
    values[i] = static_cast<int32_t>(reals[i]);
  }
  return values;
}

// a_scale * a + b_scale * b, unless that could pass kMaxEntry.
std::optional<Integers> combine(int64_t a_scale, const OperandParams& a, int64_t b_scale,
                                const OperandParams& b) {
  if (std::abs(a_scale) * a.magnitude() + std::abs(b_scale) * b.magnitude() > kMaxEntry) {
    return std::nullopt;
  }
  const auto p = static_cast<int32_t>(a_scale);
  const auto q = static_cast<int32_t>(b_scale);
  Integers sum;
  for (int i = 0; i < kCodes; ++i) sum[i] = p * a.values[i] + q * b.values[i];
  return sum;
}

// The one move of the search: amount * from.x * to.w passes from one term to the other. It changes
// one side of each and keeps both the sum and the number of terms.
bool trade(WideTerm& to, WideTerm& from, int64_t amount) {
  const auto x = combine(to.scale, to.x, amount, from.x);
  const auto w = combine(from.scale, from.w, -amount, to.w);
  if (!x || !w) return false;
  to.set_x(*x);
  from.set_w(*w);
  return to.within_limit() && from.within_limit();
}

Reals to_reals(const OperandParams& side) {
  Reals reals{};
  std::ranges::copy(side.values, reals.begin());
  return side.may_shift ? centred(reals) : reals;
}

class Search {
 public:
  explicit Search(const Terms& terms) { reset(terms); }

  [[nodiscard]] const Terms& terms() const { return terms_; }
  [[nodiscard]] bool fits() const { return std::ranges::all_of(terms_, &WideTerm::fits); }

  // Seysen's reduction: lowers the sum of the terms' squared norms by whole multiples of a side.
  void descend() {
    constexpr int kMaxSweeps = 30;
    bool moved = true;
    for (int sweep = 0; sweep < kMaxSweeps && moved && !fits(); ++sweep) {
      moved = false;
      for (size_t to = 0; to < terms_.size(); ++to) {
        for (size_t from = 0; from < terms_.size() && to < terms_.size(); ++from) {
          if (to == from) continue;
          const double unit = natural_unit(to, from);
          const double units = (best_for_x(to, from) + best_for_w(to, from)) / 2 / unit;
          if (std::abs(units) <= 0.501) continue;  // Ties would go back and forth.
          moved |= attempt(to, from, std::round(units) * unit, HUGE_VAL);
        }
      }
    }
  }

  // Random trades that may raise the cost a little, until the terms fit. Ends on the best state.
  void anneal(int moves) {
    Terms best = terms_;
    double best_cost = cost();
    for (int move = 0; move < moves && terms_.size() > 1 && !fits(); ++move) {
      size_t to = pick(terms_.size());
      if (pick(4) != 0) {
        while (terms_[to].fits()) to = pick(terms_.size());
      }
      size_t from = (to + 1 + pick(terms_.size() - 1)) % terms_.size();
      if (pick(2) != 0) std::swap(to, from);
      const double cooling = 1 - static_cast<double>(move) / moves;
      const double allowance = kHeat * cooling * static_cast<double>(pick(1024)) / 1024;
      if (attempt(to, from, random_amount(to, from), allowance) && cost() < best_cost) {
        best = terms_;
        best_cost = cost();
      }
    }
    if (!fits()) reset(best);
  }

  // Replaces the costliest term by two narrower ones.
  void split() {
    Terms terms = terms_;
    WideTerm& worst = *std::ranges::max_element(terms, {}, &WideTerm::cost);
    const auto [first, second] = worst.limbs();
    worst = first;
    terms.push_back(second);
    reset(terms);
  }

 private:
  // The sides of a term as the norms see them: centred where they may shift.
  struct Shape {
    Reals x, w;
    double x_norm, w_norm;
  };

  static Shape shape_of(const WideTerm& term) {
    const Reals x = to_reals(term.x);
    const Reals w = to_reals(term.w);
    return {.x = x, .w = w, .x_norm = dot(x, x), .w_norm = dot(w, w)};
  }

  void reset(const Terms& terms) {
    terms_ = terms;
    std::erase_if(terms_, [](const WideTerm& term) { return term.scale == 0; });
    shapes_.clear();
    for (const WideTerm& term : terms_) shapes_.push_back(shape_of(term));
  }

  [[nodiscard]] double cost() const {
    double sum = 0;
    for (const WideTerm& term : terms_) sum += term.cost();
    return sum;
  }

  size_t pick(size_t count) { return random_() % count; }

  template <size_t kCount>
  double pick_from(const std::array<double, kCount>& choices) {
    return choices[pick(kCount)];
  }

  // The amount that adds one stored side to another.
  [[nodiscard]] double natural_unit(size_t to, size_t from) const {
    return static_cast<double>(std::abs(terms_[to].w_share() * terms_[from].x_share));
  }

  // The amounts that leave the shortest x side in `to`, and the shortest w side in `from`.
  [[nodiscard]] double best_for_x(size_t to, size_t from) const {
    return -static_cast<double>(terms_[to].scale) * dot(shapes_[to].x, shapes_[from].x) /
           shapes_[from].x_norm;
  }
  [[nodiscard]] double best_for_w(size_t to, size_t from) const {
    return static_cast<double>(terms_[from].scale) * dot(shapes_[from].w, shapes_[to].w) /
           shapes_[to].w_norm;
  }

  // Round amounts are favoured, because they leave a side with a divisor to share.
  double random_amount(size_t to, size_t from) {
    const int64_t larger = std::max(terms_[to].scale, terms_[from].scale);
    const auto power = int64_t{1} << pick(std::bit_width(static_cast<uint64_t>(larger)) + 1);
    const double unit = pick_from(std::array{static_cast<double>(terms_[to].scale),
                                             static_cast<double>(terms_[from].scale),
                                             natural_unit(to, from), static_cast<double>(power)});
    const double for_x = best_for_x(to, from);
    const double for_w = best_for_w(to, from);
    const double target = pick_from(std::array{for_x, for_w, (for_x + for_w) / 2, 0.0});
    const double units = std::round(target / unit);
    return unit * (units != 0 ? units : pick_from(std::array{1.0, -1.0}));
  }

  // Makes the trade unless it raises the cost by more than the allowance.
  bool attempt(size_t to, size_t from, double amount, double allowance) {
    if (!(std::abs(amount) <= kMaxEntry)) return false;
    WideTerm gainer = terms_[to];
    WideTerm giver = terms_[from];
    if (!trade(gainer, giver, static_cast<int64_t>(amount))) return false;
    if (gainer.cost() + giver.cost() > terms_[to].cost() + terms_[from].cost() + allowance) {
      return false;
    }
    terms_[to] = gainer;
    terms_[from] = giver;
    if (gainer.scale == 0 || giver.scale == 0) {
      reset(terms_);
    } else {
      shapes_[to] = shape_of(gainer);
      shapes_[from] = shape_of(giver);
    }
    return true;
  }

  Terms terms_;
  std::vector<Shape> shapes_;
  std::mt19937 random_;  // The default seed, so that a table always gives the same terms.
};

}  // namespace

std::optional<std::vector<Term>> narrow_terms(const std::vector<RealTerm>& start, Shifts shifts,
                                              int max_terms, int moves) {
  Terms terms;
  for (const RealTerm& term : start) {
    const auto x = to_integers(term.x);
    const auto w = to_integers(term.w);
    if (!x || !w) return std::nullopt;
    if (!terms.emplace_back(*x, *w, shifts).within_limit()) return std::nullopt;
  }
  Search search(terms);
  search.descend();
  search.anneal(moves);
  for (int splits = 0; !search.fits(); ++splits) {
    if (std::ssize(search.terms()) >= max_terms || splits > 2 * kMaxTerms) return std::nullopt;
    search.split();
    search.anneal(moves / (splits + 1));
  }
  if (std::ssize(search.terms()) > max_terms) return std::nullopt;
  std::vector<Term> result;
  for (const WideTerm& term : search.terms()) result.push_back(term.narrowed());
  return result;
}

}  // namespace approx::factor
