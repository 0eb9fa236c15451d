"""Which parameters of each JAX primitive remarg's own rules take into account.

`name_of` takes an equation and returns the name by which the proof, the rewrites and the numpy
interpreter look it up. An equation with a parameter that is not listed here gets a name that none
of them knows, so each takes its safe default: JAX runs the step, and its results may depend on all
of its inputs. The table is that of jax 0.12.
"""

from jax.extend.core import JaxprEqn
from jax.lax import GatherScatterMode

from remarg.ir.jaxprs import type_of

TRANSPOSING_BROADCAST = "broadcast_in_dim in this form"
_SCATTER = "dimension_numbers mode update_consts"
_READ = {
    "argmax": "axes index_dtype",
    "argmin": "axes index_dtype",
    "bitcast_convert_type": "new_dtype",
    "broadcast_in_dim": "broadcast_dimensions shape",
    "concatenate": "dimension",
    "cond": "branches branches_platforms",
    "conj": "input_dtype",
    "convert_element_type": "new_dtype",
    "custom_linear_solve": "const_lengths jaxprs",
    "dot_general": "dimension_numbers preferred_element_type",
    "dynamic_slice": "slice_sizes",
    "eig": "compute_left_eigenvectors compute_right_eigenvectors enable_eigvec_derivs",
    "eigh": "lower sort_eigenvalues subset_by_index",
    "gather": "dimension_numbers fill_value mode slice_sizes",
    "integer_pow": "y",
    "iota": "dimension dtype shape",
    "lu_pivots_to_permutation": "permutation_size",
    "mul": "out_dtype",
    "name": "name",
    "pad": "padding_config",
    "platform_index": "platforms",
    "qr": "full_matrices pivoting",
    "reduce_precision": "exponent_bits mantissa_bits",
    "reshape": "dimensions new_sizes",
    "reshard": "concrete_mesh dst_sharding reduction_order",
    "rev": "dimensions",
    "round": "rounding_method",
    "scan": "ft_in ft_out jaxpr length reverse",
    "scatter": _SCATTER,
    "slice": "limit_indices start_indices strides",
    "sort": "dimension is_stable num_keys",
    "split": "axis sizes",
    "squeeze": "dimensions",
    "stack": "axis",
    "svd": "compute_uv full_matrices subset_by_index",
    "tile": "reps",
    "top_k": "axis is_stable k",
    "transpose": "permutation",
    "triangular_solve": "conjugate_a left_side lower transpose_a unit_diagonal",
    "unstack": "axis",
    "while": "body_jaxpr body_nconsts cond_jaxpr cond_nconsts",
    **{f"cum{how}": "axis reverse" for how in ("logsumexp", "max", "min", "prod", "sum")},
    **{f"reduce_{how}": "axes" for how in ("and", "max", "min", "or", "prod", "sum", "xor")},
    **{f"scatter-{how}": f"{_SCATTER} update_jaxpr" for how in ("add", "max", "min", "mul", "sub")},
}
# These say how or where a result is computed, and not what it is.
_HINTS = """accuracy algorithm implementation indices_are_sorted out_sharding precision sharding
    unique_indices unroll use_magma weak_type""".split()  # noqa: SIM905


def _has_unread_form(eqn: JaxprEqn) -> bool:
    """Tell whether a known parameter has a value for which the rules were not written."""
    name, params = eqn.primitive.name, eqn.params
    if name == "broadcast_in_dim":  # one that also transposes
        return list(params["broadcast_dimensions"]) != sorted(params["broadcast_dimensions"])
    if name == "bitcast_convert_type":  # one to another width, which adds or drops an axis
        return type_of(eqn.invars[0]).shape != type_of(eqn.outvars[0]).shape
    if name in ("dot_general", "mul"):  # one that accumulates in another type
        return any(type_of(var).dtype != type_of(eqn.outvars[0]).dtype for var in eqn.invars)
    return params.get("mode") == GatherScatterMode.ONE_HOT


def name_of(eqn: JaxprEqn) -> str:
    """Return the name under which an equation's rules are looked up."""
    name = eqn.primitive.name
    if "call_jaxpr" in eqn.params:  # the rules follow its body
        return name
    given = {key for key, value in eqn.params.items() if value is not None}
    unread = sorted(given.difference(_READ.get(name, "").split(), _HINTS))
    if name == "scatter" and unread == ["update_jaxpr"]:
        return "scatter-apply"  # x.at[i].apply(f)
    if unread:
        return f"{name} with {', '.join(unread)}"
    return f"{name} in this form" if _has_unread_form(eqn) else name
