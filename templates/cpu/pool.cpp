// The threads of the cpu device. One call runs all of a plan's launches, and the caller works too.
// Bundles carry this library compiled: a change to Job or Launch needs a new POOL_VERSION in runtime/devices/cpu.py.
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

struct Launch {
    void (*kernel)(const uint64_t* arguments, int64_t task, char* scratch);
    const uint64_t* arguments;
    int64_t tasks;
};

struct Job {
    const Launch* launches;
    int64_t count;
    int64_t scratch_bytes;
    int64_t threads;
};

namespace {

constexpr int MAX_THREADS = 1024;
constexpr int64_t IDLE_SPIN_NS = 50000;      // before a worker sleeps between plans
constexpr int64_t MID_PLAN_SPIN_NS = 500000;  // and within one, where the next launch is sure to come
constexpr int64_t POLITE_AFTER_NS = 10000;    // from here a spin yields, in case the awaited thread needs this core

template <class T>
struct alignas(64) Atomic {
    T value;
    T load() const { return __atomic_load_n(&value, __ATOMIC_SEQ_CST); }
    void store(T next) { __atomic_store_n(&value, next, __ATOMIC_SEQ_CST); }
    void publish(T next) { __atomic_store_n(&value, next, __ATOMIC_RELEASE); }
    void add(T amount) { __atomic_fetch_add(&value, amount, __ATOMIC_SEQ_CST); }
    bool replace(T expected, T next) {
        return __atomic_compare_exchange_n(&value, &expected, next, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
    }
};

struct Pool {
    Atomic<int> owned;       // by a caller, for one launch; the plain fields are the owner's to write
    Atomic<int> plans;       // that are under way
    Atomic<uint32_t> epoch;  // odd while a launch is open to workers
    Atomic<int> joined;      // workers inside the launch; the owner never waits for one that has yet to wake
    Atomic<int> sleepers;
    Launch launch;
    int64_t scratch_bytes, grain;
    int threads, workers;
    Atomic<uint64_t> ranges[MAX_THREADS];  // each thread's unclaimed grains: the first, and above it the end
} pool;

struct Scratch {
    int64_t capacity;
    alignas(64) char bytes[64];
};
pthread_key_t scratch_key;
pthread_once_t scratch_once = PTHREAD_ONCE_INIT;

char* own_scratch(int64_t bytes) {
    pthread_once(&scratch_once, [] { pthread_key_create(&scratch_key, free); });
    auto* scratch = static_cast<Scratch*>(pthread_getspecific(scratch_key));
    if (!scratch || scratch->capacity < bytes) {
        free(scratch);
        scratch = static_cast<Scratch*>(aligned_alloc(64, sizeof(Scratch) + (bytes + 63) / 64 * 64));
        pthread_setspecific(scratch_key, scratch);
        if (!scratch) return nullptr;
        scratch->capacity = bytes;
    }
    return scratch->bytes;
}

int64_t now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

// Spins until `done`, or until it has lasted `patience` nanoseconds.
template <class Done, class Patience>
bool spin(Done done, Patience patience) {
    for (int64_t start = 0;;) {
        for (int turn = 0; turn < 32; ++turn) {
            if (done()) return true;
#if defined(__x86_64__)
            __builtin_ia32_pause();
#elif defined(__aarch64__)
            asm volatile("yield");
#endif
        }
        const int64_t time = now();
        if (!start) start = time;
        if (time - start > patience()) return false;
        if (time - start > POLITE_AFTER_NS) sched_yield();
    }
}

uint64_t range(uint64_t first, uint64_t end) { return first | end << 32; }

// Neighbouring tasks share data, so a thief takes the far half of a range and works through it in order.
bool steal(int thief) {
    for (int step = 1; step < pool.threads; ++step) {
        Atomic<uint64_t>& victim = pool.ranges[(thief + step) % pool.threads];
        for (uint64_t seen; seen = victim.load(), uint32_t(seen) < seen >> 32;) {
            const uint64_t first = uint32_t(seen), end = seen >> 32, middle = (first + end) / 2;
            if (victim.replace(seen, range(first, middle))) {
                pool.ranges[thief].store(range(middle, end));
                return true;
            }
        }
    }
    return false;
}

void work(int thread, char* scratch) {
    const Launch launch = pool.launch;
    const int64_t grain = pool.grain;
    Atomic<uint64_t>& own = pool.ranges[thread];
    do {
        for (uint64_t seen; seen = own.load(), uint32_t(seen) < seen >> 32;) {
            if (!own.replace(seen, seen + 1)) continue;
            const int64_t first = uint32_t(seen) * grain;
            for (int64_t task = first; task < first + grain && task < launch.tasks; ++task)
                launch.kernel(launch.arguments, task, scratch);
        }
    } while (steal(thread));
}

void* worker(void* number) {
    const int thread = int(intptr_t(number));
    for (uint32_t served = 0;;) {
        uint32_t epoch;
        const auto is_open = [&] { return epoch = pool.epoch.load(), epoch % 2 && epoch != served; };
        if (!spin(is_open, [] { return pool.plans.load() ? MID_PLAN_SPIN_NS : IDLE_SPIN_NS; })) {
            pool.sleepers.add(1);
            syscall(SYS_futex, &pool.epoch.value, FUTEX_WAIT_PRIVATE, epoch, nullptr, nullptr, 0);
            pool.sleepers.add(-1);
            continue;
        }
        served = epoch;
        pool.joined.add(1);
        if (pool.epoch.load() == epoch && thread < pool.threads)
            if (char* scratch = own_scratch(pool.scratch_bytes)) work(thread, scratch);
        pool.joined.add(-1);
    }
}

// If the system refuses a thread, those that exist do the work.
void start_workers(int wanted) {
    sigset_t all, before;  // signals are for the program's own threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; pool.workers < wanted; ++pool.workers) {
        if (pthread_create(&thread, nullptr, worker, reinterpret_cast<void*>(intptr_t(pool.workers + 1)))) break;
        pthread_setname_np(thread, "dnnjit");
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

void run_together(const Job& job, const Launch& launch, char* scratch) {
    const int threads = int(launch.tasks < job.threads ? launch.tasks : job.threads);
    if (pool.workers < threads - 1) start_workers(threads - 1);
    pool.launch = launch;
    pool.scratch_bytes = job.scratch_bytes;
    pool.threads = threads;
    pool.grain = 1 + launch.tasks / (threads * 1024);
    const int64_t grains = (launch.tasks + pool.grain - 1) / pool.grain;
    for (int thread = 0; thread < threads; ++thread)
        pool.ranges[thread].publish(range(grains * thread / threads, grains * (thread + 1) / threads));

    pool.epoch.add(1);
    if (pool.sleepers.load()) syscall(SYS_futex, &pool.epoch.value, FUTEX_WAKE_PRIVATE, MAX_THREADS, nullptr, nullptr, 0);
    work(0, scratch);
    pool.epoch.add(1);
    spin([] { return pool.joined.load() == 0; }, [] { return INT64_MAX; });
}

}  // namespace

// Gives 0, or 1 if there is no memory for scratch. A caller that finds the workers taken works alone.
extern "C" int dnnjit_run(const Job* job) {
    char* scratch = own_scratch(job->scratch_bytes);
    if (!scratch) return 1;
    pool.plans.add(1);
    for (const Launch* launch = job->launches; launch != job->launches + job->count; ++launch) {
        if (launch->tasks > 1 && job->threads > 1 && pool.owned.replace(0, 1)) {
            run_together(*job, *launch, scratch);
            pool.owned.publish(0);
        } else {
            for (int64_t task = 0; task < launch->tasks; ++task) launch->kernel(launch->arguments, task, scratch);
        }
    }
    pool.plans.add(-1);
    return 0;
}

// A forked child has none of the threads.
extern "C" void dnnjit_forget_threads() { __builtin_memset(&pool, 0, sizeof pool); }
