// Checks the thread pool without TVM. It exits with 0 if all is well, and hangs if a launch waits in vain.
#include "pool.c"

#include <assert.h>

enum { THREADS = 4, LAUNCHES = 2000 };

static int count_run(int number, Group* group, void* runs) {
  assert(group->num_task == THREADS);
  ++((int*)runs)[number];
  return 0;
}

static void* launch_often(void* unused) {
  int runs[THREADS] = {0};
  relayq_set_threads(THREADS);
  for (int launch = 1; launch <= LAUNCHES; ++launch) {
    assert(relayq_launch(count_run, runs, 0) == 0);
    for (int number = 0; number < THREADS; ++number) assert(runs[number] == launch);
  }
  return unused;
}

static __thread int has_failed;

static int fail_last(int number, Group* group, void* unused) {
  has_failed |= number == group->num_task - 1;
  return number == group->num_task - 1 ? -1 : 0;
}

// A worker that the system never runs: a slot with no thread behind it.
static void check_absent_workers(void) {
  Team* team = take_team();
  team->size = THREADS;
  team->taken = 0;
  launch_often(NULL);
  forget_teams();
}

int main(void) {
  check_absent_workers();

  pthread_t callers[3];
  for (int i = 0; i < 3; ++i) pthread_create(&callers[i], NULL, launch_often, NULL);
  for (int i = 0; i < 3; ++i) pthread_join(callers[i], NULL);

  for (int launch = 0; launch < LAUNCHES; ++launch) {
    has_failed = 0;
    assert(relayq_launch(fail_last, NULL, 0) == -1 && has_failed);
  }
  return 0;
}
