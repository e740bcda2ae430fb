#include "tessalloc/origins.h"

#include <algorithm>
#include <array>
#include <string>

#include "api/handle.h"

using namespace tessalloc;

tessalloc_status tessalloc_set_interpreter(tessalloc_allocator* allocator,
                                           const tessalloc_interpreter* interpreter) {
  return unless_abandoned(allocator, [&] { allocator->hooks().set_interpreter(interpreter); });
}

tessalloc_status tessalloc_collect_cycles(tessalloc_allocator* allocator, int device,
                                          int only_if_short, size_t* freed) {
  if (freed) *freed = 0;
  return if_open(allocator, device, [&](Device& open) {
    required(freed, "freed") =
        only_if_short ? open.cycles().at_safe_point() : open.cycles().collect();
  });
}

const char* tessalloc_take_warning(tessalloc_allocator* allocator, int* device) {
  std::string text;
  unless_abandoned(allocator, [&] {
    checked(allocator).any_device([&](Device& open) {
      required(device, "device") = open.index();
      text = open.steps().take_warning();
      return !text.empty();
    });
  });
  if (text.empty()) return nullptr;
  thread_local std::array<char, 1024> kept;
  kept[text.copy(kept.data(), kept.size() - 1)] = '\0';
  return kept.data();
}

tessalloc_status tessalloc_withdraw_warning(tessalloc_allocator* allocator, int device) {
  return if_open(allocator, device, [](Device& open) { open.steps().withdraw_warning(); });
}

tessalloc_status tessalloc_get_situation(tessalloc_allocator* allocator, int device, int at_refusal,
                                         tessalloc_situation* out, tessalloc_live_block* blocks,
                                         size_t room) {
  if (out) *out = {};
  return if_open(allocator, device, [&](Device& open) {
    const auto situation = at_refusal ? open.refusals().at_latest() : open.refusals().now();
    if (!situation) return;
    required(out, "out") = situation->figures;
    if (room == 0) return;
    std::copy_n(situation->blocks.begin(), std::min(room, situation->blocks.size()),
                &required(blocks, "blocks"));
  });
}

tessalloc_status tessalloc_get_text(tessalloc_allocator* allocator, int device, uint64_t number,
                                    const char** out) {
  thread_local std::string text;
  text.clear();
  const tessalloc_status status = if_open(allocator, device, [&](Device& open) {
    required(out, "out");
    text = open.refusals().text(number);
  });
  if (out) *out = text.c_str();
  return status;
}

tessalloc_status tessalloc_remark(tessalloc_allocator* allocator, int device, const char* text) {
  return if_open(allocator, device,
                 [&](Device& open) { open.refusals().remark(&required(text, "text")); });
}
