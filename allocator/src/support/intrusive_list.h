#pragma once

namespace tessalloc {

// A doubly linked list through the `prev` and `next` members of T. It owns nothing.
template <class T>
class IntrusiveList {
 public:
  T* front() const { return front_; }
  bool empty() const { return front_ == nullptr; }

  void push_front(T* item) {
    item->prev = nullptr;
    item->next = front_;
    if (front_) front_->prev = item;
    front_ = item;
  }

  void remove(T* item) {
    (item->prev ? item->prev->next : front_) = item->next;
    if (item->next) item->next->prev = item->prev;
  }

 private:
  T* front_ = nullptr;
};

}  // namespace tessalloc
