// Appended to a model to make the shared library that csrc/cpu/compiled.cpp calls. The text is not
// preprocessed. Before it stand the types al_operand and al_sum, the multiplier al_product, and
// kAlLarge, which says that the multiplier is too large to inline more than once.

enum { kAlLanes = 32 };

// A model may fill its tables on its first call, which must be over before threads share them.
__attribute__((visibility("default"))) void al_warm_up(void) {
  volatile al_operand one = 1;
  volatile al_sum product = al_model(one, one);
}

__attribute__((visibility("default"), flatten, noinline)) void al_pairs(
    const al_operand* __restrict x, const al_operand* __restrict w, long count,
    al_sum* __restrict products) {
  for (long i = 0; i < count; ++i) products[i] = al_product(x[i], w[i]);
}

static inline void al_add_lanes(const al_operand* __restrict held,
                                const al_operand* __restrict lanes, int depth,
                                al_sum* __restrict sums, int is_x_held) {
  al_sum totals[kAlLanes] = {0};
  for (int k = 0; k < depth; ++k, lanes += kAlLanes) {
    if (kAlLarge) {
      al_operand copies[kAlLanes];
      al_sum products[kAlLanes];
      for (int i = 0; i < kAlLanes; ++i) copies[i] = held[k];
      al_pairs(is_x_held ? copies : lanes, is_x_held ? lanes : copies, kAlLanes, products);
      for (int i = 0; i < kAlLanes; ++i) totals[i] += products[i];
    } else {
      for (int i = 0; i < kAlLanes; ++i) {
        totals[i] += is_x_held ? al_product(held[k], lanes[i]) : al_product(lanes[i], held[k]);
      }
    }
  }
  for (int i = 0; i < kAlLanes; ++i) sums[i] += totals[i];
}

__attribute__((visibility("default"), flatten)) void al_x_held(const al_operand* x,
                                                               const al_operand* w, int depth,
                                                               al_sum* sums) {
  al_add_lanes(x, w, depth, sums, 1);
}

__attribute__((visibility("default"), flatten)) void al_w_held(const al_operand* w,
                                                               const al_operand* x, int depth,
                                                               al_sum* sums) {
  al_add_lanes(w, x, depth, sums, 0);
}
