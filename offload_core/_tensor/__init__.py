"""The paged tensor, and the rules by which each kind of op runs on it."""

from offload_core._tensor import dispatch, gradients
from offload_core._tensor.lazy import functions, rules
from offload_core._tensor.lazy.tensor import LazyTensor
from offload_core._tensor.paged import PagedTensor

# The rules are built on the classes that call them.
PagedTensor._dispatch, PagedTensor._page_gradient_of = dispatch.dispatch, gradients.page_gradient_of
LazyTensor._dispatch, LazyTensor._call_function = rules.dispatch, functions.call_function
