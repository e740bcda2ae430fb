// Walks a pickle without building anything, and refuses one on which Python's unpickler would
// overflow its stack, or take time or memory out of proportion. docs/formats.md states the limits.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "support/error.h"

namespace tessalloc {

class PickleLimits {
 public:
  // Throws Error. A pickle that looks up a global passes from there on: the caller must refuse
  // that.
  static void check(std::string_view pickle) {
    PickleLimits walk(pickle);
    while (walk.step()) {
    }
  }

 private:
  static constexpr uint32_t kDeepest = 100;
  static constexpr uint64_t kAllowance = 1'000'000;  // so that no ratio applies to a small file
  static constexpr uint64_t kValuesPerByte = 1000;
  static constexpr uint64_t kBytesPerContainer = 8;
  static constexpr uint64_t kMostContainers = 100'000'000;
  static constexpr uint64_t kMostEntries = 100'000'000;  // of the stack, and of the memo
  static constexpr uint64_t kMostOtherKeys = 10'000;     // only strings' hashes cannot be forced
  static constexpr uint64_t kLongestName = 255;

  struct Value {
    uint64_t size = 1;  // in values, with every shared reference written out
    uint32_t depth = 0;
    bool is_open = false;  // to more items, until it is itself an item
  };
  using Id = uint32_t;
  static constexpr Id kNumber = 0, kName = 1, kUnset = ~Id{0};
  enum Keys : uint8_t { kNoKeys = 0, kAllKeys = 1, kPairs = 2 };  // the stride between keys

  explicit PickleLimits(std::string_view pickle) : pickle_(pickle) {}

  [[noreturn]] static void refuse(const std::string& why) {
    throw Error(TESSALLOC_INVALID_ARGUMENT, why);
  }

  void require(bool holds) const {
    if (!holds) refuse("it is damaged at byte " + std::to_string(at_));
  }

  void skip(uint64_t bytes) {
    if (bytes > pickle_.size() - at_) refuse("it is cut short");
    at_ += bytes;
  }

  uint64_t number(size_t bytes) {
    skip(bytes);
    uint64_t value = 0;
    for (size_t back = 1; back <= bytes; ++back) {
      value = value << 8 | static_cast<uint8_t>(pickle_[at_ - back]);
    }
    return value;
  }

  void push(Id id) {
    if (stack_.size() >= kMostEntries) refuse("a list is over the limit of 100 million items");
    stack_.push_back(id);
  }

  Id create(const Value& value) {
    if (values_.size() > std::min(kAllowance + at_ / kBytesPerContainer, kMostContainers)) {
      refuse("it is over the limit of one container for 8 bytes, or of 100 million in all");
    }
    values_.push_back(value);
    return static_cast<Id>(values_.size() - 1);
  }

  void push_bytes(size_t length_bytes, Id if_short) {
    const uint64_t length = number(length_bytes);
    skip(length);
    push(length <= kLongestName ? if_short : create({length / 8}));
  }

  // Where the top `count` values begin. The unpickler does not reach below a mark.
  size_t top(size_t count) const {
    require(stack_.size() >= count + (marks_.empty() ? 0 : marks_.back()));
    return stack_.size() - count;
  }

  size_t pop_mark() {
    require(!marks_.empty());
    const size_t mark = marks_.back();
    marks_.pop_back();
    return mark;
  }

  // Takes the values from `first` up off the stack.
  void fill(Id id, size_t first, Keys keys) {
    Value& container = values_[id];
    for (size_t index = first; index < stack_.size(); ++index) {
      Value& item = values_[stack_[index]];
      item.is_open = false;
      container.size += item.size;
      container.depth = std::max(container.depth, item.depth + 1);
      if (container.size > kAllowance + kValuesPerByte * pickle_.size()) {
        refuse("its shared references expand to over the limit of 1000 values for each byte");
      }
      if (keys != kNoKeys && (index - first) % keys == 0 && stack_[index] != kName) {
        other_keys_ += item.size;
      }
    }
    stack_.resize(first);
    if (container.depth > kDeepest) refuse("it is nested deeper than the limit of 100 levels");
    if (other_keys_ > kMostOtherKeys) {
      refuse("it is over the limit of 10,000 values in keys that are no short strings");
    }
    if (!container.is_open) refuse("it contains itself, or adds to a value that is complete");
  }

  void build(size_t first, Keys keys, bool stays_open) {
    const Id id = create({1, 1, true});
    fill(id, first, keys);
    values_[id].is_open = stays_open;
    push(id);
  }

  void extend(size_t first, Keys keys) {
    require(first > (marks_.empty() ? 0 : marks_.back()));
    fill(stack_[first - 1], first, keys);
  }

  // The unpickler's memo is an array, which it makes as long as the index asks.
  void remember(uint64_t index) {
    if (index >= std::min(kAllowance + at_, kMostEntries)) {
      refuse("its memo is over the limit of one entry for each byte, or of 100 million in all");
    }
    if (index >= memo_.size()) memo_.resize(index + 1, kUnset);
    remembered_ += memo_[index] == kUnset ? 1 : 0;
    memo_[index] = stack_[top(1)];
  }

  void recall(uint64_t index) {
    require(index < memo_.size() && memo_[index] != kUnset);
    push(memo_[index]);
  }

  // The unpickler drops what is left of a frame that an opcode runs over, and would then read
  // other opcodes than those that were checked.
  bool step() {
    const bool in_frame = at_ < frame_end_;
    const bool goes_on = apply(static_cast<uint8_t>(number(1)), in_frame);
    require(!in_frame || at_ <= frame_end_);
    return goes_on;
  }

  // The opcodes with which protocols 2 to 5 write plain data, named as in Python's pickletools.
  bool apply(uint8_t opcode, bool in_frame) {
    // clang-format off
    switch (opcode) {
      case '.': case 'c': case 0x93: return false;                // STOP, GLOBAL, STACK_GLOBAL
      case 0x80: skip(1); break;                                  // PROTO
      case 0x95: begin_frame(in_frame); break;                    // FRAME
      case '(': mark(); break;                                    // MARK
      case '0': stack_.resize(top(1)); break;                     // POP
      case '1': stack_.resize(pop_mark()); break;                 // POP_MARK
      case '2': push(stack_[top(1)]); break;                      // DUP
      case 'N': case 0x88: case 0x89: push(kNumber); break;       // NONE, NEWTRUE, NEWFALSE
      case 'K': skip(1); push(kNumber); break;                    // BININT1
      case 'M': skip(2); push(kNumber); break;                    // BININT2
      case 'J': skip(4); push(kNumber); break;                    // BININT
      case 'G': skip(8); push(kNumber); break;                    // BINFLOAT
      case 0x8a: push_bytes(1, kNumber); break;                   // LONG1
      case 0x8b: push_bytes(4, kNumber); break;                   // LONG4
      case 0x8c: case 'U': case 'C': push_bytes(1, kName); break; // SHORT_BINUNICODE and its kin
      case 'X': case 'T': case 'B': push_bytes(4, kName); break;  // BINUNICODE and its kin
      case 0x8d: case 0x8e: case 0x96: push_bytes(8, kName); break;  // BINUNICODE8 and its kin
      case ']': case '}': case 0x8f: build(top(0), kNoKeys, true); break;  // EMPTY_LIST, ...
      case ')': build(top(0), kNoKeys, false); break;             // EMPTY_TUPLE
      case 0x85: case 0x86: case 0x87:                            // TUPLE1, TUPLE2, TUPLE3
        build(top(opcode - 0x84U), kNoKeys, false); break;
      case 't': build(pop_mark(), kNoKeys, false); break;         // TUPLE
      case 0x91: build(pop_mark(), kAllKeys, false); break;       // FROZENSET
      case 'l': build(pop_mark(), kNoKeys, true); break;          // LIST
      case 'd': build(pop_mark(), kPairs, true); break;           // DICT
      case 'a': extend(top(1), kNoKeys); break;                   // APPEND
      case 'e': extend(pop_mark(), kNoKeys); break;               // APPENDS
      case 's': extend(top(2), kPairs); break;                    // SETITEM
      case 'u': extend(pop_mark(), kPairs); break;                // SETITEMS
      case 0x90: extend(pop_mark(), kAllKeys); break;             // ADDITEMS
      case 'q': remember(number(1)); break;                       // BINPUT
      case 'r': remember(number(4)); break;                       // LONG_BINPUT
      case 0x94: remember(remembered_); break;                    // MEMOIZE
      case 'h': recall(number(1)); break;                         // BINGET
      case 'j': recall(number(4)); break;                         // LONG_BINGET
      default: refuse("byte " + std::to_string(at_ - 1) + " is damaged, or is not plain data");
    }
    // clang-format on
    return true;
  }

  void begin_frame(bool in_frame) {
    const uint64_t length = number(8);
    require(!in_frame);
    if (length > pickle_.size() - at_) refuse("it is cut short");
    frame_end_ = at_ + length;
  }

  void mark() {
    if (marks_.size() > kDeepest) refuse("it is nested deeper than the limit of 100 levels");
    marks_.push_back(stack_.size());
  }

  std::string_view pickle_;
  size_t at_ = 0;
  size_t frame_end_ = 0;
  std::vector<Value> values_ = {Value{}, Value{}};  // kNumber and kName stand for all of their kind
  std::vector<Id> stack_, memo_;
  std::vector<size_t> marks_;
  uint64_t remembered_ = 0;
  uint64_t other_keys_ = 0;
};

}  // namespace tessalloc
