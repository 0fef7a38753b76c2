// How the kernels write their sums out.
#pragma once

#include "cuda/stage.h"

namespace approx::cuda {

// Like Epilogue::with_store, but adding where the stage adds.
template <class Sum, class Visitor>
__device__ __forceinline__ void with_store(const Stage& stage, const Visitor& visitor) {
  if constexpr (!SumTraits<Sum>::kIsFloat) {
    const auto add = [&](auto* out) {
      visitor(
          [out, weight = stage.weight](Sum sum, const RowParams<Sum>& a, const RowParams<Sum>& b) {
            atomicAdd(out + a.index + b.index, weight * raw_output(sum, a, b));
          });
    };
    void* out = stage.epilogue.out;
    if (stage.adds && stage.epilogue.dtype == Dtype::Int32) return add(static_cast<unsigned*>(out));
    if (stage.adds) return add(static_cast<unsigned long long*>(out));
  }
  stage.epilogue.with_store<Sum>(visitor);
}

// A tile of sums in shared memory. Going through it, a warp writes neighbouring outputs whether
// rows or columns are contiguous, and each line is worked out once.
template <class Sum, int kRows, int kColumns, int kThreads>
struct Tile {
  RowParams<Sum> rows[kRows], columns[kColumns];
  Sum sums[kRows][kColumns + 1];  // the odd pitch spreads a column over the banks

  // Where the tile lies, and whether it is the first of the splits of K, which alone adds what
  // belongs to the lines.
  struct Place {
    int group, row, row_end, column;
    bool is_first;
  };

  // All threads call this after writing `sums`. The columns' lines may be those of the last call.
  __device__ __forceinline__ void store(const Stage& stage, const Place& place,
                                        bool has_columns = false) {
    const Epilogue& epilogue = stage.epilogue;
    const int row_count = min(kRows, place.row_end - place.row);
    const int column_count = min(kColumns, stage.columns - place.column);
    find_lines(rows, epilogue.rows, place.row, row_count, place);
    if (!has_columns) find_lines(columns, epilogue.columns, place.column, column_count, place);
    __syncthreads();
    if (!SumTraits<Sum>::kIsFloat && epilogue.narrowing.exists()) narrow(epilogue);

    with_store<Sum>(stage, [&](const auto& store) {
      if (epilogue.rows.stride() < epilogue.columns.stride()) {
        walk<kRows, kColumns + 1, 1>(rows, row_count, columns, column_count, store);
      } else {
        walk<kColumns, 1, kColumns + 1>(columns, column_count, rows, row_count, store);
      }
    });
  }

 private:
  __device__ __forceinline__ void narrow(const Epilogue& epilogue) {
#pragma unroll 4
    for (int i = threadIdx.x; i < kRows * kColumns; i += kThreads) {
      const int r = i / kColumns, c = i % kColumns;
      sums[r][c] = epilogue.narrowed(sums[r][c], rows[r].table_offset, columns[c].table_offset);
    }
    __syncthreads();
  }

  // Neighbouring lanes take neighbouring `fast` lines, at least a sector's worth. A thread keeps a
  // few of them in registers, so that it loads a `slow` line once for several outputs.
  template <int kFast, int kFastPitch, int kSlowPitch, class Store>
  __device__ __forceinline__ void walk(const RowParams<Sum>* fast, int fast_count,
                                       const RowParams<Sum>* slow, int slow_count,
                                       const Store& store) const {
    constexpr int kOwn = lesser(kFast / 8, 4), kLanes = kFast / kOwn, kStep = kThreads / kLanes;
    constexpr int kBatch = lesser(8 / kOwn, kRows * kColumns / kFast / kStep);
    static_assert(kThreads % kLanes == 0 && kRows * kColumns / kFast % (kBatch * kStep) == 0);
    const int first = threadIdx.x % kLanes;
    RowParams<Sum> own[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) own[i] = fast[first + i * kLanes];

    // Lines and sums past the counts are stale. They are read, so that a batch's loads overlap.
#pragma unroll 1
    for (int s = threadIdx.x / kLanes; s < slow_count; s += kBatch * kStep) {
      RowParams<Sum> others[kBatch];
      Sum values[kBatch][kOwn];
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        others[j] = slow[s + j * kStep];
#pragma unroll
        for (int i = 0; i < kOwn; ++i) {
          values[j][i] =
              (&sums[0][0])[(first + i * kLanes) * kFastPitch + (s + j * kStep) * kSlowPitch];
        }
      }
      const auto store_batch = [&](const auto& exists) {
#pragma unroll
        for (int n = 0; n < kBatch * kOwn; ++n) {
          const int j = n / kOwn, i = n % kOwn;
          if (exists(i, j)) store(values[j][i], own[i], others[j]);
        }
      };
      const auto exists = [&](int i, int j) {
        return first + i * kLanes < fast_count && s + j * kStep < slow_count;
      };
      // Without branches between the outputs, their arithmetic overlaps.
      if (exists(kOwn - 1, kBatch - 1)) {
        store_batch([](int, int) { return true; });
      } else {
        store_batch(exists);
      }
    }
  }

  template <int kCount>
  __device__ __forceinline__ static void find_lines(RowParams<Sum> (&lines)[kCount],
                                                    const OperandParams& side, int first, int count,
                                                    const Place& place) {
    // All loads come first, so that the thread waits for global memory once.
    constexpr int kOwn = ceil_div(kCount, kThreads);
    RowSums totals[kOwn];
#pragma unroll
    for (int n = 0; n < kOwn; ++n) {
      totals[n] = side.totals(place.group,
                              first + min(static_cast<int>(threadIdx.x) + n * kThreads, count - 1));
    }
#pragma unroll
    for (int n = 0; n < kOwn; ++n) {
      const int i = threadIdx.x + n * kThreads;
      if (i >= count) break;
      RowParams<Sum> line = side.params<Sum>(place.group, first + i, totals[n]);
      if (!place.is_first) line.table_offset = 0;
      lines[i] = line;
    }
  }
};

}  // namespace approx::cuda
