// The host side: packs entries into tables and launches the kernels.
#include <algorithm>
#include <stdexcept>
#include <string>

#include "cuda/coalesce.cuh"
#include "cuda/gpu.h"
#include "cuda/judge.cuh"
#include "cuda/ranks.cuh"
#include "cuda/row_update.cuh"
#include "cuda/stats.cuh"
#include "cuda/transform.cuh"
#include "cuda/update.cuh"

namespace fastclip::cuda {
namespace {

static_assert(sizeof(Table<kSmallTable>) + sizeof(Decision) + 8 <= 4096);
static_assert(sizeof(Table<kLargeTable>) + sizeof(Decision) + 8 <= 32764);
static_assert(sizeof(SmallUpdateTable) + sizeof(Decision) + 16 <= 4096);
static_assert(sizeof(LargeUpdateTable) + sizeof(Decision) + 16 <= 32764);

void check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA error while ") + action + ": " +
                           cudaGetErrorString(error));
}

// Unlike <<< >>>, this returns the launch's own error, and never one left by an earlier call.
template <class Kernel, class... Arguments>
void launch(Kernel kernel, unsigned blocks, void* stream, const Arguments&... arguments) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(kThreads);
  config.stream = static_cast<cudaStream_t>(stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a fastclip kernel");
}

class Launcher final : public Gpu {
 public:
  explicit Launcher(int index) : index_(index) {
    int multiprocessors = 0, driver = 0;
    check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, index),
          "opening the GPU");
    check(cudaDriverGetVersion(&driver), "reading the driver's version");
    max_blocks_ = multiprocessors * kBlocksPerMultiprocessor;
    max_update_blocks_ = multiprocessors * kUpdateBlocksPerMultiprocessor;
    large_tables_ = driver >= kLargeParametersSince;
  }

  bool is_current() const override {
    int current = 0;
    check(cudaGetDevice(&current), "finding the current GPU");
    return current == index_;
  }

  size_t workspace_bytes(const Updates& updates) const override {
    return max_blocks_ * sizeof(Partial<double>) + updates.parameters.size() * sizeof(Count);
  }

  size_t stats_workspace_bytes(size_t entries) const override {
    return (max_blocks_ + std::min<size_t>(entries, kLargeTable)) * sizeof(TensorStats);
  }

  void run(const Entries& entries, const Updates& updates, const Request& request,
           const Thresholds& thresholds, const Results& results, bool writes, void* workspace,
           void* stream) const override {
    Count* counts = counts_in(workspace, updates);
    const unsigned filled =
        counts ? reduce(with_counts(entries, updates, true), request, workspace, counts, stream)
               : reduce(entries, request, workspace, nullptr, stream);
    Decision decision{request, results, static_cast<Partial<double>*>(workspace), filled};
    const bool judged = !writes || thresholds.any();
    if (judged) {
      launch(judge_kernel, 1, stream, decision, thresholds, static_cast<const Norms*>(nullptr));
      if (!writes) return;
      decision.partials = nullptr;
      decision.request.total_norm = {0, results.total_norm, results.dtype};
      decision.request.max_norm = {0, results.max_norm, results.dtype};
      const bool* holds_back = updates.any() ? results.skipped : results.found_inf;
      decision.request.found_inf = {0, holds_back, {}, true};
    }
    write(entries, updates, decision, !judged, counts, stream);
  }

  void decide(const Norms* norms, const Request& request, const Thresholds& thresholds,
              const Results& results, void* stream) const override {
    launch(judge_kernel, 1, stream, Decision{request, results, nullptr, 0}, thresholds, norms);
  }

  void transform(const Entries& entries, const Updates& updates, const Request& request,
                 void* workspace, void* stream) const override {
    Count* counts = counts_in(workspace, updates);
    if (counts) reduce(with_counts(entries, updates, false), request, workspace, counts, stream);
    write(entries, updates, {request, {}, nullptr, 0}, false, counts, stream);
  }

  void stats(const Entries& entries, TensorStats* rows, void* workspace,
             void* stream) const override {
    auto* partials = static_cast<TensorStats*>(workspace);
    for_each_table(entries, [&](const auto& table) {
      constexpr int kCapacity = std::decay_t<decltype(table)>::kSlots;
      const uint32_t span = (table.chunks() - 1) / max_blocks_ + 1;
      const unsigned blocks = (table.chunks() - 1) / span + 1;
      launch(stats_kernel<kCapacity>, blocks, stream, table, span, partials);
      launch(rows_kernel<kCapacity>, table.count, stream, table, span, partials, rows);
      rows += table.count;
    });
  }

  void join_ranks(const ranks::Row* tables, const ranks::Grid& grid, ranks::Row* joined,
                  float* norm, bool asserts, void* stream) const override {
    launch(ranks_kernel, 1, stream, tables, grid, joined, norm, asserts);
  }

  void sum_runs(const Runs& runs, void* workspace, void* stream) const override {
    auto* starts = static_cast<int64_t*>(workspace);
    auto* tiles = reinterpret_cast<double*>(starts + runs.capacity + 1);
    const int64_t per_row =
        runs.width / (is_packed(runs) ? kVectorBytes / item_size(runs.dtype) : 1);
    launch(tiles_kernel, blocks_across(std::max(runs.rows, runs.rows / runs.tile * per_row)),
           stream, runs, starts, tiles);
    launch(sums_kernel, blocks_across(runs.capacity * per_row), stream, runs, starts, tiles);
  }

  void update_rows(const Updates& updates, const SparseRows& rows, const Request& request,
                   void* stream) const override {
    const Parameter& own = updates.parameters[0];
    const Decision decision{request, {}, nullptr, 0};
    const int64_t lanes = rows.moves_all
                              ? rows.cells * rows.width
                              : rows.count * rows.lanes(own.form == Form::coded ? kBlock : 1);
    Rules::with(updates.rule, [&](auto rule) {
      auto* kernel = row_step_kernel<decltype(rule), false>;
      if (rows.moves_all) kernel = row_step_kernel<Sgd, true>;
      launch(kernel, std::min(blocks_across(lanes), 2 * max_blocks_), stream, own,
             updates.groups[own.group], rows, decision);
    });
    launch(row_count_kernel, 1, stream, own.steps, rows, decision);
  }

 private:
  // For across_grid. Blocks beyond those that run at once even out work of uneven length.
  unsigned blocks_across(int64_t count) const {
    return std::min<int64_t>(count / kThreads + 1, 8 * max_blocks_);
  }

  // No more blocks than run at once: the second launch reads a partial sum for each of the first's.
  unsigned blocks_for(uint32_t chunks) const { return std::min(chunks, max_blocks_); }

  template <int kCapacity>
  static auto reduce_kernel_for(Order order, const Table<kCapacity>&) {
    auto* kernel = reduce_kernel<Order::l2, kCapacity>;
    if (order == Order::l1) kernel = reduce_kernel<Order::l1, kCapacity>;
    if (order == Order::inf) kernel = reduce_kernel<Order::inf, kCapacity>;
    return kernel;
  }

  template <class Visit>
  void for_each_table(const Entries& entries, Visit visit) const {
    const Entry *entry = entries.data(), *end = entry + entries.size();
    const auto next = [&](auto& table) {
      entry = table.fill(entry, end);
      visit(table);
    };
    while (entry != end) {
      if (end - entry > kSmallTable && large_tables_) {
        Table<kLargeTable> table;
        next(table);
      } else {
        Table<kSmallTable> table;
        next(table);
      }
    }
  }

  Count* counts_in(void* workspace, const Updates& updates) const {
    const auto counts = [](const Parameter& each) { return each.steps != nullptr; };
    if (std::none_of(updates.parameters.begin(), updates.parameters.end(), counts)) return nullptr;
    return reinterpret_cast<Count*>(static_cast<Partial<double>*>(workspace) + max_blocks_);
  }

  // The entries on which reduce_kernel copies the step counts. Unless it `measures`, they are
  // empty.
  static Entries with_counts(Entries entries, const Updates& updates, bool measures) {
    for (size_t i = 0; i < entries.size(); ++i) {
      entries[i].dst = updates.parameters[i].steps;
      if (!measures) entries[i].numel = 0;
    }
    return entries;
  }

  // Returns the number of partial sums.
  unsigned reduce(const Entries& entries, const Request& request, void* workspace, Count* counts,
                  void* stream) const {
    unsigned filled = 0;
    for_each_table(entries, [&](const auto& table) {
      const unsigned blocks = blocks_for(table.chunks());
      launch(reduce_kernel_for(request.order, table), blocks, stream, table, request,
             static_cast<Partial<double>*>(workspace), filled, counts);
      filled = std::max(filled, blocks);
      if (counts) counts += table.count;
    });
    return filled;
  }

  // Nothing touches the partial sums meanwhile, so each launch comes to the same verdict. Only the
  // first `publishes` it, since that also counts a skip.
  void write(const Entries& entries, const Updates& updates, const Decision& decision,
             bool publishes, const Count* counts, void* stream) const {
    if (!updates.any()) {
      return for_each_table(entries, [&](const auto& table) {
        constexpr int kCapacity = std::decay_t<decltype(table)>::kSlots;
        launch(transform_kernel<kCapacity>, blocks_for(table.chunks()), stream, table, decision,
               publishes);
        publishes = false;
      });
    }
    const auto is_written = [](const Entry& entry) { return entry.dst != nullptr; };
    const bool unscales = std::any_of(entries.begin(), entries.end(), is_written);
    size_t done = 0;
    const auto next = [&](auto& table) {
      using Filled = std::decay_t<decltype(table)>;
      table.fill(entries, updates, done);
      Rules::with(updates.rule, [&](auto rule) {
        launch(update_kernel<decltype(rule), Filled>, std::min(table.chunks(), max_update_blocks_),
               stream, table, decision, publishes && done == 0, unscales,
               counts ? counts + done : nullptr);
      });
      done += table.count;
    };
    while (done < entries.size()) {
      if (SmallUpdateTable::holds(updates, done) || !large_tables_) {
        SmallUpdateTable table;
        next(table);
      } else {
        LargeUpdateTable table;
        next(table);
      }
    }
  }

  int index_;
  uint32_t max_blocks_, max_update_blocks_;
  bool large_tables_;
};

}  // namespace

Gpu* fastclip_open_gpu(int index) { return new Launcher(index); }

}  // namespace fastclip::cuda
