// Makes sure that a call which is forbidden, or which the card lacks, never passes unnoticed.
#include <unistd.h>

#include <cstdio>
#include <utility>

#include "card.h"

State card_state;
std::recursive_mutex card_mutex;

// Never freed, since other libraries call the card before and after this one's constructors and destructors run.
static std::string& complaints() {
  static auto* text = new std::string;
  return *text;
}

void complain(const std::string& what) {
  Lock lock(card_mutex);
  fprintf(stderr, "simulated card: %s\n", what.c_str());
  complaints() += what + "\n";
}

// build.py sends every function that has no stand-in here.
extern "C" int card_lacks(const char* function) {
  complain(std::string(function) + " has no stand-in; write one in tests/card/");
  return cudaErrorNotSupported;
}

extern "C" const char* card_take_complaints() {
  Lock lock(card_mutex);
  static std::string taken;
  taken = std::exchange(complaints(), "");
  return taken.c_str();
}

// A program that swallowed the error still ends as a failure.
__attribute__((destructor)) static void fail_if_complaints_are_left() {
  if (!complaints().empty()) {
    fflush(nullptr);
    _exit(70);
  }
}
