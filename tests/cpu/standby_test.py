"""The hand-over of work to a thread that stands by, driven from Python's threads."""

import concurrent.futures
import itertools
import threading

from absl.testing import absltest

from jax_elemwise.cpu import standby
from tests.support import cpu_kernels

KERNEL, OTHER_KERNEL = 4096, 8192
# A thread that began then has worked for long enough to stand by as long as any does.
LONG_AGO = 0


def new_code():
    """With slots and counts of its own."""
    return cpu_kernels.generated(standby.count_run, standby.hand_over, standby.wait)


def exchange(code, count, *, waiting, callers):
    """Hands over `count` pieces of work from each caller. Gives those sent and received."""
    done, numbers = threading.Event(), itertools.count(2)

    def receive(number):
        found = []
        while not done.is_set():
            if work := code.wait(number, KERNEL, LONG_AGO):
                found.append((number, work))
        return found

    def send(_):
        offers = zip(itertools.cycle(waiting), numbers)
        return list(itertools.islice((x for x in offers if code.hand_over(*x)), count))

    with concurrent.futures.ThreadPoolExecutor(len(waiting) + callers) as pool:
        received = pool.map(receive, waiting)
        try:
            sent = list(itertools.chain(*pool.map(send, range(callers))))
        finally:
            done.set()
        return sent, list(itertools.chain(*received))


class StandbyTest(absltest.TestCase):
    def test_work_is_refused_unless_a_thread_is_waiting(self):
        code = new_code()
        self.assertFalse(code.hand_over(1, 64))
        self.assertEqual(code.wait(1, KERNEL, LONG_AGO), 0)
        self.assertFalse(code.hand_over(1, 64))

    def test_accepted_work_reaches_one_thread_with_its_number(self):
        """Callers compete, as do two threads with one number."""
        sent, received = exchange(new_code(), 50, waiting=(1, 1, 2), callers=2)
        self.assertLen(sent, 100)
        self.assertCountEqual(received, sent)

    def test_threads_stand_by_ever_more_rarely_until_work_comes(self):
        code = new_code()

        def runs_with_standby(kernel, count):
            return [i for i in range(count) if code.count_run(kernel)]

        for kernel in (KERNEL, OTHER_KERNEL):
            self.assertEqual(runs_with_standby(kernel, 200), [0, 1, 2, 4, 8, 16, 32, 64, 128, 192])
        exchange(code, 1, waiting=(1,), callers=1)
        self.assertEqual(runs_with_standby(KERNEL, 5), [0, 1, 2, 4])
        self.assertEqual(runs_with_standby(OTHER_KERNEL, 5), [])


if __name__ == "__main__":
    absltest.main()
