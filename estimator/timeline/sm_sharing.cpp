#include "estimator/timeline/sm_sharing.h"

#include <algorithm>

namespace steptime {

Seconds SmSharing::add_side(Seconds start, Seconds end, double share) {
  Seconds overlap{};
  for (auto span = std::ranges::upper_bound(main_, start, {}, &Span::end); span != main_.end() && span->start < end;
       ++span) {
    overlap += std::min(end, span->end) - std::max(start, span->start);
  }
  if (main_.empty() || end > main_.back().end) side_.push_back({.start = start, .end = end, .share = share});
  return overlap * share;
}

Seconds SmSharing::add_main(Seconds start, Seconds duration) {
  std::erase_if(side_, [&](const Span& span) { return span.end <= start; });
  Seconds lost{};
  for (const Span& span : side_)
    lost += span.share * std::max(std::min(start + duration, span.end) - std::max(start, span.start), Seconds{});
  return main_.emplace_back(Span{.start = start, .end = start + duration + lost}).end;
}

void SmSharing::forget_before(Seconds time) {
  while (!main_.empty() && main_.front().end <= time) main_.pop_front();
}

}  // namespace steptime
