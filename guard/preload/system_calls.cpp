// syscall(), by which programs reach what their C library was too old to have.
#include <sys/syscall.h>

#include "guard/preload/interposing.h"

namespace steptime::guard {

INTERPOSE(long, syscall, (long number, long a, long b, long c, long d, long e, long f)) {
  const auto text = [](long word) { return reinterpret_cast<const char*>(word); };  // NOLINT(performance-no-int-to-ptr)
  const auto small = [](long word) { return static_cast<int>(word); };
  constexpr long io_uring_setup = 425, openat2 = 437, fchmodat2 = 452;  // on every architecture
  // This is also how threads wait for each other, so the guard is not asked for unless it is needed.
  switch (number) {
    case SYS_openat: return guarded_openat(small(a), text(b), small(c), d);
    case SYS_unlinkat: return guarded_unlinkat(small(a), text(b), small(c));
    case SYS_renameat2: return guarded_renameat2(small(a), text(b), small(c), text(d), e);
    case SYS_statx:
      return guarded_statx(small(a), text(b), small(c), d,
                           reinterpret_cast<struct statx*>(e));  // NOLINT(performance-no-int-to-ptr)
    case io_uring_setup:
    case openat2:
    case fchmodat2:
      if (active_guard() == nullptr) break;
      errno = ENOSYS;  // as on an older kernel, for which every caller has another way
      return -1;
    default: break;
  }
  return REAL(syscall)(number, a, b, c, d, e, f);
}

}  // namespace steptime::guard
