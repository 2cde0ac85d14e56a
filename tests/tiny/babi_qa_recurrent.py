from tests.tiny.babi_qa import tiny

__all__ = ["tiny"]
