// Messages between the processes that trace a run's ranks. They pass through files, in a folder for each rank.
#pragma once

#include <filesystem>
#include <fstream>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace steptime {

// Each is a process of its own, so a ring through thousands of ranks must stop somewhere.
constexpr int most_traced_ranks = 32;

class RankMail {
 public:
  // The nth message of a rank's on one subject.
  struct Ticket {
    int sender = 0;
    std::string subject;
    std::size_t number = 0;
  };

  RankMail(std::filesystem::path folder, int rank);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] bool is_traced(int rank) const;
  // Or one of them has failed.
  [[nodiscard]] bool others_have_ended() const;
  // Asks for a process for the rank, unless it has one. False where there are too many.
  bool start(int rank);

  void post(const std::string& subject, std::string_view contents);
  [[nodiscard]] Ticket expect(int sender, const std::string& subject);
  // Waits for it. Where steptime has stopped the sender, its last message of that size stands in, or nothing does.
  // In a deadlock, or once the sender has failed, this process ends. `place` is the user's line.
  [[nodiscard]] std::string collect(const Ticket& ticket, std::size_t size, const std::string& place);

  // This rank posts no more: its script has ended, or has been stopped.
  void close(bool script_ended);

 private:
  struct Posted {
    std::streamoff read = 0;
    std::map<std::string, std::vector<std::string>> by_subject;
  };
  struct Wait {
    Ticket ticket;
    std::string place;
  };

  [[nodiscard]] std::filesystem::path file(int rank, const char* name) const;
  [[nodiscard]] bool has_arrived(const Ticket& ticket);
  [[nodiscard]] std::optional<Wait> wait_of(int rank) const;
  void end_if_deadlocked();
  [[noreturn]] void end_in_deadlock(const std::string& message) const;

  std::filesystem::path folder_;
  int rank_;
  std::ofstream outbox_;
  bool closed_ = false;
  std::map<int, bool> started_;
  std::map<std::pair<int, std::string>, std::size_t> expected_;
  std::map<int, Posted> posted_;
};

// For a fork of rank 0 with one thread: forks again for each rank that is asked for, and returns only there, with the
// rank. It ends, and ends them, with rank 0's process.
[[nodiscard]] int serve_ranks(const std::filesystem::path& folder, int first_process);

// The ranks that have a folder in this one, in order.
[[nodiscard]] std::vector<int> ranks_in(const std::filesystem::path& folder);

}  // namespace steptime
