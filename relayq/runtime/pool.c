// The threads that kernels run on. It is linked into each CPU module, and compiles as C or as C++.
//
// TVM's own pool gives task i to worker i and waits for it, so on a busy machine every layer waits for a time
// slice. Here the caller takes back each task that no worker has started. It waits only for work in progress.
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#ifdef __cplusplus
extern "C" {
#endif

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_SEQ_CST)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_SEQ_CST)

enum { MAX_THREADS = 256 };
// A worker with nothing to do offers its core to others at once, and sleeps after this long.
enum { AWAKE_NS = 1000000 };
// A task in progress that takes this much longer than the caller's own has probably lost its core.
enum { PATIENCE_NS = 200000 };

// TVMParallelGroupEnv and FTVMParallelLambda, of TVM's c_backend_api.h.
typedef struct {
  void* sync_handle;
  int32_t num_task;
} Group;
typedef int (*Task)(int number, Group* group, void* data);

enum { EMPTY, POSTED, STARTED, FAILED };

// Where one worker looks for its task. It fills a pair of cache lines, which some CPUs fetch together.
typedef struct __attribute__((aligned(128))) {
  int state, number;
  Task task;
  void* data;
  Group group;
  pthread_t worker;
  struct Team* team;
} Slot;

// The workers of one launch at a time. Slot 0 stands for the caller.
typedef struct Team {
  Slot slots[MAX_THREADS];
  int sleepers, wake_ups, stopping;
  __attribute__((aligned(128))) int taken;
  int size;
  struct Team* next;
} Team;

static Team* teams;
static int default_threads;
static cpu_set_t allowed_cpus;
static __thread int own_threads;

static int change(int* place, int from, int to) {
  return __atomic_compare_exchange_n(place, &from, to, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

static int64_t now_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

// Whether the slot leaves `state` within about a microsecond.
static int leaves_soon(Slot* slot, int state) {
  for (int spin = 0; spin < 64; ++spin) {
    if (LOAD(slot->state) != state) return 1;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
  }
  return 0;
}

static int run_if_posted(Slot* slot) {
  if (!change(&slot->state, POSTED, STARTED)) return 0;
  int status = slot->task(slot->number, &slot->group, slot->data);
  __atomic_store_n(&slot->state, status ? FAILED : EMPTY, __ATOMIC_RELEASE);
  return 1;
}

static void wake(Team* team) {
  STORE(team->sleepers, 0);
  __atomic_add_fetch(&team->wake_ups, 1, __ATOMIC_SEQ_CST);
  syscall(SYS_futex, &team->wake_ups, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static void sleep_unless_posted(Slot* slot) {
  Team* team = slot->team;
  int wake_ups = LOAD(team->wake_ups);
  STORE(team->sleepers, 1);
  if (LOAD(slot->state) != POSTED && !LOAD(team->stopping))
    syscall(SYS_futex, &team->wake_ups, FUTEX_WAIT_PRIVATE, wake_ups, NULL, NULL, 0);
}

static void* work(void* own_slot) {
  Slot* slot = (Slot*)own_slot;
  Slot* end = slot->team->slots + MAX_THREADS;
  // Its creator may have been confined since this library was loaded, as by TVM's own pool.
  sched_setaffinity(0, sizeof allowed_cpus, &allowed_cpus);
  int64_t last_task = now_ns();
  while (!LOAD(slot->team->stopping)) {
    if (leaves_soon(slot, EMPTY) && run_if_posted(slot)) {
      // It also stands in for its next neighbours, so that the caller is not left with all the absent ones.
      for (Slot* next = slot + 1; next < end && LOAD(next->state) == POSTED; ++next) run_if_posted(next);
      last_task = now_ns();
    } else if (now_ns() - last_task < AWAKE_NS) {
      sched_yield();
    } else {
      sleep_unless_posted(slot);
      last_task = now_ns();
    }
  }
  return NULL;
}

// If the system refuses a thread, its tasks are left to the others.
static void grow(Team* team, int size) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);  // Workers inherit the mask, and must not take signals.
  for (; team->size < size; ++team->size) {
    Slot* slot = &team->slots[team->size];
    slot->team = team;
    if (pthread_create(&slot->worker, NULL, work, slot)) slot->team = NULL;
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

// There are as many teams as there have ever been launches at once.
static Team* take_team(void) {
  for (Team* team = LOAD(teams); team; team = team->next)
    if (change(&team->taken, 0, 1)) return team;
  char* memory = (char*)calloc(1, sizeof(Team) + __alignof__(Team));
  if (!memory) return NULL;
  Team* team = (Team*)(memory + -(uintptr_t)memory % __alignof__(Team));
  team->slots[0].data = memory;
  team->taken = team->size = 1;
  team->next = LOAD(teams);
  while (!__atomic_compare_exchange_n(&teams, &team->next, team, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {
  }
  return team;
}

static void wait_for(Slot* slot) {
  for (int64_t since = 0; !leaves_soon(slot, STARTED);) {
    if (!since) since = now_ns();
    if (now_ns() - since > PATIENCE_NS) sched_yield();
  }
}

// Sets how many threads the kernels that this thread calls run on. 0 restores the default.
__attribute__((visibility("default"))) void relayq_set_threads(int count) { own_threads = count; }

// It takes the place of TVMBackendParallelLaunch. Tasks are independent, so it needs no barrier.
__attribute__((visibility("protected"))) int relayq_launch(Task task, void* data, int ignored_count) {
  (void)ignored_count;
  int count = own_threads > 0 ? own_threads : default_threads;
  Team* team = count > 1 ? take_team() : NULL;
  Group group = {NULL, !team ? 1 : count < MAX_THREADS ? count : MAX_THREADS};
  if (!team) return task(0, &group, data);
  if (team->size < group.num_task) grow(team, group.num_task);

  Slot *first = team->slots + 1, *end = team->slots + group.num_task;
  for (Slot* slot = first; slot < end; ++slot) {
    slot->task = task;
    slot->number = (int)(slot - team->slots);
    slot->data = data;
    slot->group = group;
    __atomic_store_n(&slot->state, POSTED, __ATOMIC_RELEASE);
  }
  // A worker that dozes off just now misses this launch, which only leaves its task to the caller.
  if (LOAD(team->sleepers)) wake(team);
  int status = task(0, &group, data);
  for (Slot* slot = first; slot < end; ++slot)
    if (LOAD(slot->state) == POSTED) run_if_posted(slot);
  for (Slot* slot = first; slot < end; ++slot) {
    wait_for(slot);
    // TVM keeps an error's message with the thread that met it, so the caller has to meet it too.
    if (LOAD(slot->state) == FAILED) {
      STORE(slot->state, EMPTY);
      status = status ? status : task(slot->number, &group, data);
    }
  }
  __atomic_store_n(&team->taken, 0, __ATOMIC_RELEASE);
  return status;
}

// Kernels launch through this pointer. Hidden, it overrides the weak one that TVM would point at its pool.
__attribute__((visibility("hidden"))) int (*__TVMBackendParallelLaunch)(Task, void*, int) = relayq_launch;

// A forked child has none of its parent's workers.
static void forget_teams(void) { teams = NULL; }

__attribute__((constructor)) static void start(void) {
  int cpus = sched_getaffinity(0, sizeof allowed_cpus, &allowed_cpus) ? 1 : CPU_COUNT(&allowed_cpus);
  const char* setting = getenv("TVM_NUM_THREADS");
  if (!setting) setting = getenv("OMP_NUM_THREADS");
  default_threads = setting && atoi(setting) > 0 ? atoi(setting) : cpus;
  pthread_atfork(NULL, NULL, forget_teams);
}

// The workers must be gone before their code is unloaded. At exit, a team may still be in use.
__attribute__((destructor)) static void stop(void) {
  for (Team *team = __atomic_exchange_n(&teams, NULL, __ATOMIC_SEQ_CST), *next; team; team = next) {
    next = team->next;
    if (!change(&team->taken, 0, 1)) continue;
    STORE(team->stopping, 1);
    wake(team);
    for (int i = 1; i < team->size; ++i)
      if (team->slots[i].team) pthread_join(team->slots[i].worker, NULL);
    free(team->slots[0].data);
  }
}

#ifdef __cplusplus
}
#endif
