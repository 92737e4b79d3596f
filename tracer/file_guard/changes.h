// Carries out each change that the script asks for, really or in a slot. docs/files.md has the rules.
#pragma once

#include "tracer/file_guard/policy.h"
#include "tracer/file_guard/view.h"

namespace steptime::file_guard {

class Changes {
 public:
  Changes(const Records& records, const View& view, const Policy& policy)
      : records_(records), view_(view), policy_(policy) {}

  [[nodiscard]] int open(int base, const std::string& path, int flags, mode_t mode, Purpose purpose) const;
  // Makes an open file temporary if its purpose calls for that. Returns whether it now is.
  bool reconsider(int descriptor, Purpose purpose) const;  // NOLINT(modernize-use-nodiscard)

  void make_folder(const Place& place, mode_t mode) const;
  void make_symlink(const std::string& target, const Place& place) const;
  void make_hard_link(const Place& source, const Place& place) const;
  void remove(const Place& place, bool folder) const;
  void rename(const Place& source, const Place& destination) const;

 private:
  [[nodiscard]] int create(const Place& place, int flags, mode_t mode, Purpose purpose) const;
  [[nodiscard]] bool diverts(const Place& place, Purpose purpose) const;
  [[nodiscard]] std::string divert(const Place& place, const Status& status, bool keeps_bytes) const;
  [[nodiscard]] bool needs_slot(const Place& place, bool must_pass, bool is_private = false) const;
  [[nodiscard]] std::string claim_slot(const Place& place) const;
  void check_removal(const Place& place, bool folder) const;
  void vacate(const Place& place, bool strictly) const;
  void move_to_slot(const Place& source, const std::string& slot) const;
  [[nodiscard]] bool rename_really(const Place& source, const Place& destination) const;

  const Records& records_;
  const View& view_;
  const Policy& policy_;
};

}  // namespace steptime::file_guard
