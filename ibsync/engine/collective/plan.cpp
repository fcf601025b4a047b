#include "plan.h"

#include <algorithm>
#include <map>
#include <stdexcept>

namespace ibsync::collective {

Plan::Plan(std::vector<Step> all_steps, int next, int previous) : steps(std::move(all_steps)) {
  std::map<std::pair<Queue::Kind, int>, size_t> known;
  const auto queue_of = [&](Queue::Kind kind, int peer) -> Queue& {
    if (kind == Queue::kLocal) return queues.emplace_back(Queue{kind, -1, {}});
    const auto [entry, fresh] = known.try_emplace({kind, peer}, queues.size());
    if (fresh) queues.push_back({kind, peer, {}});
    return queues[entry->second];
  };
  for (uint32_t index = 0; index < steps.size(); ++index) {
    const Step& step = steps[index];
    bool sound = (step.source || step.target) && (step.target || !step.addend);
    for (const auto& slot : {step.source, step.target, step.addend}) {
      if (!slot) continue;
      sound = sound && slot->first <= kScratch && slot->second < UINT32_MAX;
      if (sound) chunks[slot->first] = std::max(chunks[slot->first], slot->second + 1);
    }
    for (const uint32_t earlier : step.after) sound = sound && earlier < index;
    if (!sound || (step.target && step.target->first == kInput)) {
      throw std::invalid_argument("a step of the plan is malformed");
    }
    reduces = reduces || step.addend;
    const auto kind = !step.target ? Queue::kSend : !step.source ? Queue::kReceive : Queue::kLocal;
    queue_of(kind, step.peer).steps.push_back(index);
  }
  if (next >= 0) queue_of(Queue::kSend, next);
  if (previous >= 0) queue_of(Queue::kReceive, previous);
}

}  // namespace ibsync::collective
