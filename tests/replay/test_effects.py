import queue

from normopt.graph.purity import is_pure


def test_a_method_that_python_overrides_is_judged_by_its_class_in_c():
    class Registry(dict):
        def get(self, key):
            return super().get(key)

    class Inbox(queue.SimpleQueue):
        def get(self):
            return super().get()

    assert is_pure(super(Registry, Registry()).get) and not is_pure(super(Inbox, Inbox()).get)
