// The disk as the script sees it. An entry in a folder's overlay, called a slot, takes the place of the real one of its
// name. A slot holds a temporary file, folder or link; or says that the name is gone; or is an alias for a real entry.
#pragma once

#include <array>
#include <atomic>
#include <map>

#include "tracer/file_guard/records.h"

namespace steptime::file_guard {

struct Place {
  std::string name;      // the absolute path as the script knows it
  std::string beneath;   // where its entry would be without a slot
  std::string entry;     // that, or its slot
  std::string content;   // the entry, or what it is an alias for; empty where the name is gone
  bool is_plain = true;  // the way there met no slot

  [[nodiscard]] std::optional<Status> status() const { return content.empty() ? std::nullopt : status_of(content); }
};

class View {
 public:
  explicit View(const Records& records);

  // Until then, reading needs no help.
  [[nodiscard]] bool has_slots() const { return shared_->has_slots; }

  // Walks a path as the kernel would, from a folder's descriptor or AT_FDCWD. The last part may be missing.
  [[nodiscard]] Place find(int base, const std::string& path, bool follows) const;
  [[nodiscard]] Place child_of(const Place& folder, const std::string& name) const;

  [[nodiscard]] bool alters(const std::string& folder) const;
  // Each name, with its content.
  [[nodiscard]] std::map<std::string, std::string> list(const std::string& folder) const;

  // Where a temporary entry for the place goes. What says that its name is gone is removed.
  [[nodiscard]] std::string slot_for(const Place& place) const;
  void hide(const Place& place) const;
  void make_alias(const std::string& slot, const std::string& real) const;

 private:
  static constexpr std::size_t filter_size = 1U << 16U;

  struct Shared {  // with forks
    std::atomic<bool> has_slots;
    std::array<std::atomic<bool>, filter_size> names;  // by their hashes; most lookups end here
  };

  [[nodiscard]] std::atomic<bool>& may_have_slot(const std::string& name) const;

  const Records& records_;
  Shared* shared_;
};

}  // namespace steptime::file_guard
