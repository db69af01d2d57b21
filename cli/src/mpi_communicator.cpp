#include "mpi_communicator.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <cstdlib>
#include <filesystem>

#include "ttrace/error.h"
#include "ttrace/shell.h"

namespace ttrace {
namespace {

/// How many ranks Open MPI's or MPICH's launcher started, or 0 without one.
int launched_ranks() {
  // Slurm sets these for every task, though tasks that call ttrace seldom all do.
  const bool by_mpich = environment_variable("SLURM_STEP_ID").empty() ||
                        !environment_variable("MPI_LOCALNRANKS").empty();
  std::string count = environment_variable("OMPI_COMM_WORLD_SIZE");
  if (count.empty() && by_mpich) count = environment_variable("PMI_SIZE");
  return static_cast<int>(std::strtol(count.c_str(), nullptr, 10));
}

}  // namespace

std::unique_ptr<Communicator> join_mpi_communicator(std::optional<bool> wanted) {
  const int launched = launched_ranks();
  if (!wanted.value_or(launched > 1)) return nullptr;

  // A module of its own, so that the program runs where there is no MPI.
  const auto folder = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  const auto beside = folder / "libttrace_mpi.so";
  const auto path =
      std::filesystem::exists(beside) ? beside : folder / "../lib" / beside.filename();
  const std::string advice =
      "install ttrace from source where `mpicc` is the launcher's MPI, or compare without mpirun";
  if (!std::filesystem::exists(path)) throw Error("this ttrace was built without MPI", {}, advice);
  // Open MPI's own plugins need its symbols to be global.
  void* module = ::dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
  void* join = module != nullptr ? ::dlsym(module, "ttrace_join_mpi") : nullptr;
  if (join == nullptr) throw Error("cannot load ttrace's MPI module", {::dlerror()}, advice);

  std::unique_ptr<Communicator> communicator(reinterpret_cast<Communicator* (*)()>(join)());
  if (launched > 1 && communicator->size() != launched) {
    throw Error("ttrace was built with another MPI than the one that launched it",
                {fmt::format("{} ranks were launched, and its MPI sees {}", launched,
                             communicator->size())},
                advice);
  }
  return communicator;
}

}  // namespace ttrace
