// Ranks that each hold a shard of the gradients, and agree on every step with one small collective.
// Run it with `mpirun -n 3 mpi_ranks`. From step 31 the last rank's forward pass is broken.
#include <mpi.h>

#include <cmath>
#include <cstdio>
#include <scalekeeper/scaler.hpp>
#include <vector>

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);

  // Every rank gets the same reports, so one of them prints.
  scalekeeper::Scaler scaler({}, rank == 0 ? scalekeeper::log_to_stderr() : nullptr);
  std::vector<float> shard(100 * static_cast<std::size_t>(rank));  // The first is empty.
  const std::vector<scalekeeper::Tensor> gradients{
      {shard.data(), shard.size(), scalekeeper::DType::fp32, "weight"}};
  std::vector<scalekeeper::Evidence> all(ranks);
  double norm = 0;
  try {
    for (int step = 1; step <= 100; ++step) {
      const float loss = step > 30 && rank == ranks - 1 ? NAN : 0.5F;
      shard.assign(shard.size(), loss * scaler.scale());

      const scalekeeper::Evidence mine = scaler.measure(loss, gradients).on_rank(rank);
      MPI_Allgather(&mine, sizeof mine, MPI_BYTE, all.data(), sizeof mine, MPI_BYTE,
                    MPI_COMM_WORLD);
      const scalekeeper::Decision decision = scaler.step(merge(all, scalekeeper::Layout::shards));
      if (decision.apply()) norm = decision.grad_norm;
    }
  } catch (const scalekeeper::TrainingFailed& failure) {
    std::printf("rank %d: last norm %.4f, stopped at step %d by rank %u\n", rank, norm,
                static_cast<int>(failure.report().step),
                failure.report().evidence.findings.loss.rank);
  }
  MPI_Finalize();
}
