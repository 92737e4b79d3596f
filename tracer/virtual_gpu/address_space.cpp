#include "tracer/virtual_gpu/address_space.h"

#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <string_view>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

#include "steptime/trace.h"

namespace steptime::vgpu {
namespace {

struct AddressSpace {
  static constexpr std::int64_t size = std::int64_t{1} << 44U;  // 16 TiB
  char* start = nullptr;
  std::int64_t used = 0;
  std::unordered_map<std::int64_t, std::vector<void*>> released;  // by size

  // Under `ulimit -v` a mapping would use up the script's own allowance. The addresses only need to fault, so they are
  // then taken, unmapped, from 1 TiB on: Linux puts programs and their mappings below 4 GiB and above 20 TiB.
  AddressSpace() {
    void* mapping = ::mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    start = mapping != MAP_FAILED ? static_cast<char*>(mapping) : reinterpret_cast<char*>(std::uintptr_t{1} << 40U);
  }
};

AddressSpace& address_space() {
  static auto* space = new AddressSpace;
  return *space;
}

struct sigaction earlier_fault_handler;

void on_fault(int signal, siginfo_t* info, void* /*context*/) {
  const AddressSpace& space = address_space();
  if (info->si_addr >= space.start && info->si_addr < space.start + AddressSpace::size) {
    constexpr std::string_view message =
        "steptime: native code touched a GPU tensor's memory directly, and the virtual GPU has none. This is "
        "usually a "
        "CUDA extension; wrap it in a torch.library operator with a fake implementation.\n";
    std::ignore = ::write(STDERR_FILENO, message.data(), message.size());
  }
  ::sigaction(signal, &earlier_fault_handler, nullptr);
  std::ignore = std::raise(signal);
}

}  // namespace

void* reserve_address(std::int64_t bytes) {
  AddressSpace& space = address_space();
  const std::int64_t size = allocated_size(bytes);
  if (auto& spare = space.released[size]; !spare.empty()) {
    void* address = spare.back();
    spare.pop_back();
    return address;
  }
  if (space.used + size > AddressSpace::size) space.used = 0;  // overlapping addresses are better than none
  return space.start + std::exchange(space.used, space.used + size);
}

void release_address(void* address, std::int64_t bytes) {
  address_space().released[allocated_size(bytes)].push_back(address);
}

void explain_raw_reads() {
  address_space();
  struct sigaction action{};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  ::sigaction(SIGSEGV, &action, &earlier_fault_handler);
}

}  // namespace steptime::vgpu
