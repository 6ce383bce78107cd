// Blocking calls on a pool of threads, which works everywhere.
#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>

#include "engine.h"

namespace aio {

namespace {

class ThreadEngine : public Engine {
  public:
    ThreadEngine(unsigned max_threads, const Doorbell& doorbell)
        : max_threads_(max_threads), doorbell_(doorbell) {
        threads_.reserve(max_threads);
    }

    ~ThreadEngine() override {
        {
            std::lock_guard lock(mutex_);
            stopping_ = true;
        }
        work_arrived_.notify_all();
        for (std::thread& thread : threads_) thread.join();
    }

    void submit(const Operations& operations, Operations& finished) override {
        in_flight_ += operations.size();
        grow();
        if (threads_.empty()) {
            for (Operation* operation : operations) operation->run();
            finished.insert(finished.end(), operations.begin(), operations.end());
            in_flight_ -= operations.size();
            return;
        }
        {
            std::lock_guard lock(mutex_);
            for (Operation* operation : operations) {
                (operation->priority == Priority::kDemand ? demand_ : background_).push_back(operation);
            }
        }
        for (size_t woken = 0; woken < std::min(operations.size(), threads_.size()); ++woken) {
            work_arrived_.notify_one();
        }
    }

    void collect(Operations& finished) override {
        if (in_flight_ == 0) return;
        std::lock_guard lock(mutex_);
        finished.insert(finished.end(), finished_.begin(), finished_.end());
        in_flight_ -= finished_.size();
        finished_.clear();
    }

  private:
    void grow() {
        try {
            while (threads_.size() < std::min(in_flight_, max_threads_)) {
                threads_.push_back(start_thread("aio-worker", [this] { work(); }));
            }
        } catch (const std::system_error&) {
            // At the process's thread limit. Those that we have do the work, or else the caller does.
        }
    }

    void work() {
        std::unique_lock lock(mutex_);
        for (;;) {
            work_arrived_.wait(lock,
                               [this] { return stopping_ || !demand_.empty() || !background_.empty(); });
            if (stopping_) return;
            std::deque<Operation*>& line = demand_.empty() ? background_ : demand_;
            Operation* operation = line.front();
            line.pop_front();
            lock.unlock();
            operation->run();
            lock.lock();
            finished_.push_back(operation);
            if (finished_.size() == 1) {
                lock.unlock();
                doorbell_.ring();
                lock.lock();
            }
        }
    }

    const size_t max_threads_;
    const Doorbell& doorbell_;
    std::vector<std::thread> threads_;
    size_t in_flight_ = 0;

    std::mutex mutex_;
    std::condition_variable work_arrived_;
    std::deque<Operation*> demand_;
    std::deque<Operation*> background_;
    Operations finished_;
    bool stopping_ = false;
};

}  // namespace

std::unique_ptr<Engine> make_thread_engine(unsigned max_threads, const Doorbell& doorbell) {
    return std::make_unique<ThreadEngine>(max_threads, doorbell);
}

}  // namespace aio
