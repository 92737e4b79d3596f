// A rank's folder holds `posts`, and as they come about `waits`, `stopped` or `ended`, and `done` or `failed`. Making
// the folder asks for the rank, and serve_ranks() starts it.
#include "tracer/recording/rank_mail.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <iomanip>
#include <set>
#include <thread>

#include "steptime/files.h"
#include "steptime/outcome.h"
#include "tracer/format/text.h"

namespace steptime {
namespace fs = std::filesystem;
namespace {

std::string waiting_text(int rank, const std::string& place, int sender) {
  return fmt::format("rank {} waits{}{} for rank {}", rank, place.empty() ? "" : " at ", place, sender);
}

// A rank that only gave up waiting for another has no failure of its own.
void note_end(const fs::path& own, const std::string& failure) {
  const Ending ending = outcome_in(own).ending;
  const bool has_succeeded = ending == Ending::traced || ending == Ending::no_step;
  if (!has_succeeded && !failure.empty()) leave_outcome(own.c_str(), Ending::script_error, failure);
  write_atomically(own / (has_succeeded ? "done" : "failed"), "");
}

}  // namespace

std::vector<int> ranks_in(const fs::path& folder) {
  std::vector<int> ranks;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, absent)) {
    if (const auto rank = number_in<int>(entry.path().filename().string())) ranks.push_back(*rank);
  }
  std::ranges::sort(ranks);
  return ranks;
}

int serve_ranks(const fs::path& folder, int first_process) {
  std::set<int> started{0};
  std::map<pid_t, fs::path> running;
  for (; ::getppid() == first_process; std::this_thread::sleep_for(std::chrono::milliseconds(20))) {
    for (const int rank : ranks_in(folder)) {
      if (!started.insert(rank).second) continue;
      const fs::path own = folder / std::to_string(rank);
      const pid_t child = ::fork();
      if (child > 0) running[child] = own;
      if (child < 0) note_end(own, "could not be started");
      if (child != 0) continue;
      const int output = ::creat((own / "output").c_str(), S_IRUSR | S_IWUSR);
      for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) ::dup2(output, stream);
      return rank;
    }
    int status = 0;
    for (pid_t child = 0; (child = ::waitpid(-1, &status, WNOHANG)) > 0; running.erase(child)) {
      note_end(running[child], WIFSIGNALED(status) ? fmt::format("was ended by signal {}", WTERMSIG(status)) : "");
    }
  }
  for (const auto& [child, own] : running) ::kill(child, SIGKILL);
  ::_exit(0);
}

RankMail::RankMail(fs::path folder, int rank) : folder_(std::move(folder)), rank_(rank) {
  fs::create_directories(file(rank, ""));
  outbox_.open(file(rank, "posts"), std::ios::binary);
}

fs::path RankMail::file(int rank, const char* name) const { return folder_ / std::to_string(rank) / name; }

bool RankMail::is_traced(int rank) const { return fs::exists(file(rank, "")); }

bool RankMail::others_have_ended() const {
  const std::vector<int> ranks = ranks_in(folder_);
  return std::ranges::any_of(ranks, [&](int rank) { return fs::exists(file(rank, "failed")); }) ||
         std::ranges::all_of(ranks, [&](int rank) { return rank == rank_ || fs::exists(file(rank, "done")); });
}

bool RankMail::start(int rank) {
  const auto [known, is_new] = started_.try_emplace(rank);
  if (is_new) {
    if (!closed_ && std::ssize(ranks_in(folder_)) < most_traced_ranks) fs::create_directories(file(rank, ""));
    known->second = is_traced(rank);
  }
  return known->second;
}

void RankMail::post(const std::string& subject, std::string_view contents) {
  outbox_ << std::quoted(subject) << contents.size() << '\n' << contents << std::flush;
}

RankMail::Ticket RankMail::expect(int sender, const std::string& subject) {
  return {.sender = sender, .subject = subject, .number = expected_[{sender, subject}]++};
}

bool RankMail::has_arrived(const Ticket& ticket) {
  Posted& posted = posted_[ticket.sender];
  const std::vector<std::string>& messages = posted.by_subject[ticket.subject];
  if (ticket.number < messages.size()) return true;
  std::ifstream posts(file(ticket.sender, "posts"), std::ios::binary);
  posts.seekg(posted.read);
  std::string subject;
  for (std::streamsize size = 0; posts >> std::quoted(subject) >> size && posts.get() == '\n';) {
    std::string contents(size, '\0');
    if (!posts.read(contents.data(), size)) break;  // it is still being written
    posted.by_subject[subject].push_back(std::move(contents));
    posted.read = posts.tellg();
  }
  return ticket.number < messages.size();
}

std::string RankMail::collect(const Ticket& ticket, std::size_t size, const std::string& place) {
  using namespace std::chrono_literals;
  constexpr auto longest_pause = 10ms;
  const std::vector<std::string>& messages = posted_[ticket.sender].by_subject[ticket.subject];
  bool is_known_to_wait = false;
  for (auto pause = 200us; !has_arrived(ticket); pause = std::min<decltype(pause)>(2 * pause, longest_pause)) {
    if (fs::exists(file(ticket.sender, "failed"))) ::_exit(0);
    const bool is_stopped = closed_ || fs::exists(file(ticket.sender, "stopped"));
    if ((is_stopped || fs::exists(file(ticket.sender, "ended"))) && !has_arrived(ticket)) {
      if (!is_stopped) end_in_deadlock(waiting_text(rank_, place, ticket.sender) + ", which has ended");
      const auto last = std::ranges::find(messages.rbegin(), messages.rend(), size, &std::string::size);
      return last != messages.rend() ? *last : "";
    }
    if (pause == longest_pause && !std::exchange(is_known_to_wait, true))
      write_atomically(file(rank_, "waits"),
                       fmt::format("{} {} {}\n{}\n", ticket.sender, ticket.number, ticket.subject, place));
    if (is_known_to_wait) end_if_deadlocked();
    std::this_thread::sleep_for(pause);
  }
  return messages[ticket.number];
}

// Its latest long one, which may be over.
std::optional<RankMail::Wait> RankMail::wait_of(int rank) const {
  std::ifstream text(file(rank, "waits"));
  Wait wait;
  text >> wait.ticket.sender >> wait.ticket.number >> std::ws;
  std::getline(text, wait.ticket.subject);
  return std::getline(text, wait.place) ? std::optional(wait) : std::nullopt;
}

// All the waits are read before any is checked, so that none can have ended in between.
void RankMail::end_if_deadlocked() {
  std::map<int, Wait> waits;
  for (int rank = rank_; waits.empty() || rank != rank_; rank = waits[rank].ticket.sender) {
    const std::optional<Wait> wait = wait_of(rank);
    if (!wait || !waits.emplace(rank, *wait).second) return;  // a circle without this rank is for its members to find
  }
  std::string message;
  for (const auto& [rank, wait] : waits) {
    if (has_arrived(wait.ticket) || fs::exists(file(rank, "stopped"))) return;
    message += (message.empty() ? "" : "; ") + waiting_text(rank, wait.place, wait.ticket.sender);
  }
  end_in_deadlock(message);
}

void RankMail::end_in_deadlock(const std::string& message) const {
  leave_outcome(folder_.c_str(), Ending::script_error, "the ranks would wait for ever: ", message);
  ::_exit(0);
}

void RankMail::close(bool script_ended) {
  if (!std::exchange(closed_, true)) write_atomically(file(rank_, script_ended ? "ended" : "stopped"), "");
}

}  // namespace steptime
