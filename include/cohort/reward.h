/* A reward in C or C++. Build a shared library, and name it as `function: library.so:symbol`. */
#ifndef COHORT_REWARD_H
#define COHORT_REWARD_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* One completion. Text is UTF-8 and ends in a 0. Nothing here outlives the call. */
struct CohortCompletion {
  size_t size;        /* of this struct, to which later releases only add */
  const char* prompt; /* as the model read it */
  const char* text;   /* without special tokens */
  size_t text_size;
  const int32_t* ids; /* with the closing EOS */
  size_t id_count;
  const char* row_json;    /* the dataset's row */
  const char* kwargs_json; /* the reward's kwargs in the config */
  int64_t global_step;     /* steps finished */
};

/* Any other status is a failure, and is treated as the reward's on_error says. */
#define COHORT_SCORED 0
#define COHORT_NOT_APPLICABLE 1

#ifdef __cplusplus
}
#define COHORT_LINKAGE extern "C"
#else
#define COHORT_LINKAGE
#endif

/* Begins a reward's definition. It is called on the main thread of each of several processes. */
#define COHORT_REWARD(name)                                       \
  COHORT_LINKAGE __attribute__((visibility("default"))) int name( \
      const struct CohortCompletion* completion, double* score)

#endif
