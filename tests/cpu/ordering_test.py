"""The order of a loop's instructions."""

from absl.testing import absltest

from jax_elemwise.cpu import ordering
from jax_elemwise.cpu.dialect import DIALECT
from tests.support.descriptions import F32, traced


def branching(x):
    first, second = x + 1, x - 2
    return (x * x) / x + first * second


class OrderingTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.given = traced(branching, F32).basic_block(DIALECT).instructions

    def test_the_chain_through_a_division_starts_first(self):
        found = ordering.ordered(self.given, limit=4)
        self.assertEqual([x.name for x in found], ["mul", "div", "add", "sub", "mul", "add"])

    def test_an_order_that_holds_too_many_values_is_not_taken(self):
        self.assertEqual(ordering.most_live(ordering.ordered(self.given, limit=4)), 3)
        self.assertSequenceEqual(ordering.ordered(self.given, limit=2), self.given)


if __name__ == "__main__":
    absltest.main()
