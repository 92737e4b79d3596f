#include "guard/preload/backstops.h"

#include <fcntl.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tracer/format/descriptor.h"

namespace steptime::guard {
namespace {

// From linux/landlock.h, which older systems lack. The calls have these numbers on every architecture.
constexpr long create_ruleset = 444, add_rule = 445, restrict_self = 446;
constexpr unsigned ask_for_version = 1, rule_for_folder = 1;
// Writing to a file, and making or removing each kind of entry; since version 2, moving one to another folder.
constexpr std::uint64_t rights_to_change = 0x3ff2;
constexpr std::uint64_t right_to_truncate = 0x4000;  // since version 3

struct [[gnu::packed]] FolderRule {
  std::uint64_t rights;
  std::int32_t folder;
};

#ifdef __x86_64__
constexpr unsigned architecture = AUDIT_ARCH_X86_64;
constexpr std::array older_changes{SYS_creat, SYS_unlink, SYS_rename, SYS_mkdir,  SYS_rmdir, SYS_link,   SYS_symlink,
                                   SYS_mknod, SYS_chmod,  SYS_chown,  SYS_lchown, SYS_utime, SYS_utimes, SYS_futimesat};
#else
constexpr unsigned architecture = AUDIT_ARCH_AARCH64;
constexpr std::array<int, 0> older_changes{};
#endif
constexpr std::array changes{
    SYS_unlinkat,  SYS_renameat,  SYS_renameat2,   SYS_mkdirat,      SYS_linkat,       SYS_symlinkat, SYS_mknodat,
    SYS_fchmod,    SYS_fchmodat,  SYS_fchown,      SYS_fchownat,     SYS_utimensat,    SYS_truncate,  SYS_setxattr,
    SYS_lsetxattr, SYS_fsetxattr, SYS_removexattr, SYS_lremovexattr, SYS_fremovexattr, SYS_mount,     SYS_umount2};
// The calls from here on came with Linux 5.1 or later, and have older forms that programs fall back on.
constexpr unsigned first_recent_call = 424;

class CallFilter {
 public:
  CallFilter() {
    load(offsetof(seccomp_data, arch));
    unless(BPF_JEQ, architecture, ENOSYS);
    load(offsetof(seccomp_data, nr));
    when(BPF_JGE, first_recent_call, ENOSYS);
  }

  void refuse(unsigned call, int code) { when(BPF_JEQ, call, code); }

  void refuse_opening_to_write(unsigned call, unsigned flags_argument) {
    program_.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 4));
    load(offsetof(seccomp_data, args) + (flags_argument * sizeof(std::uint64_t)));
    when(BPF_JSET, O_WRONLY | O_RDWR | O_CREAT | O_TRUNC, EROFS);
    answer(SECCOMP_RET_ALLOW);
  }

  bool install() {
    answer(SECCOMP_RET_ALLOW);
    const sock_fprog program{.len = static_cast<unsigned short>(program_.size()), .filter = program_.data()};
    return ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && ::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
  }

 private:
  void load(unsigned offset) { program_.push_back(BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offset)); }
  void answer(unsigned verdict) { program_.push_back(BPF_STMT(BPF_RET | BPF_K, verdict)); }
  void when(unsigned test, unsigned value, int code) {
    program_.push_back(BPF_JUMP(BPF_JMP | test | BPF_K, value, 0, 1));
    answer(SECCOMP_RET_ERRNO | code);
  }
  void unless(unsigned test, unsigned value, int code) {
    program_.push_back(BPF_JUMP(BPF_JMP | test | BPF_K, value, 1, 0));
    answer(SECCOMP_RET_ERRNO | code);
  }

  std::vector<sock_filter> program_;
};

}  // namespace

void confine_writes(const Store& store) {
  // Without this, a set-user-id program would ignore LD_PRELOAD.
  ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  const bool is_confined = !Descriptor(::open((store.root() + "/settings").c_str(), O_WRONLY | O_CLOEXEC));
  const long version = ::syscall(create_ruleset, nullptr, 0, ask_for_version);
  if (is_confined || version < 2) return;  // the first version forbids every move between folders
  const std::uint64_t rights = rights_to_change | (version >= 3 ? right_to_truncate : 0);
  const Descriptor rules(static_cast<int>(::syscall(create_ruleset, &rights, sizeof(rights), 0)));
  std::vector<std::string> folders = store.settings().kept;
  folders.insert(folders.end(), {store.in_overlay(""), store.run_folder(), store.settings().cache, "/dev", "/proc"});
  for (const std::string& path : folders) {
    const Descriptor folder(::open(path.c_str(), O_PATH | O_CLOEXEC));
    const FolderRule rule{.rights = rights, .folder = folder.get()};
    ::syscall(add_rule, rules.get(), rule_for_folder, &rule, 0);
  }
  ::syscall(restrict_self, rules.get(), 0);
}

bool allow_only_reading(bool allows_network) {
  CallFilter filter;
  for (const int call : changes) filter.refuse(call, EROFS);
  for (const int call : older_changes) filter.refuse(call, EROFS);
  filter.refuse(SYS_kill, EPERM);
  if (!allows_network) filter.refuse(SYS_socket, EACCES);
  filter.refuse_opening_to_write(SYS_openat, 2);
#ifdef SYS_open
  filter.refuse_opening_to_write(SYS_open, 1);
#endif
  return filter.install();
}

}  // namespace steptime::guard
