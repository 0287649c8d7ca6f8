"""Graphs as formulas, and proofs that two formulas are equal."""

import numpy as np
import sympy as sp

from gradfuse.compiler.symbolic.evaluation import Evaluation


def outputs(graph, arguments):
    """Every element of every output, from a formula, an array of them or a known array for each input."""
    arrays = [np.array(x, object) if isinstance(x, sp.Basic) else x for x in arguments]
    return [formula for array in Evaluation(graph, arrays).outputs for formula in array.flat]


def near(formula, point):
    """The smooth formula that this one equals around `point`, which lies on no kink."""
    if not formula.args:
        return formula
    if isinstance(formula, sp.Piecewise):
        return next(near(value, point) for value, condition in formula.args if near(condition, point))
    args = [near(arg, point) for arg in formula.args]

    def at(part):
        return part.xreplace(point).evalf(chop=True)

    if formula.is_Relational or isinstance(formula, sp.floor | sp.ceiling | sp.Heaviside):
        return formula.func(*map(at, args))
    if isinstance(formula, sp.Max | sp.Min):
        return (max if isinstance(formula, sp.Max) else min)(args, key=at)
    if isinstance(formula, sp.Abs | sp.sign) and at(args[0]).is_real:
        return sp.sign(at(args[0])) * (args[0] if isinstance(formula, sp.Abs) else 1)
    return formula.func(*args)


def _in_elementary_terms(formula):
    return sp.expand_func(sp.hyperexpand(formula)).rewrite(sp.erf)


def _by_definition(formula):
    """SymPy does not use W exp(W) = z by itself."""
    formula = formula.xreplace({sp.exp(-w): w / w.args[0] for w in formula.atoms(sp.LambertW)})
    return sp.simplify(formula.rewrite(sp.zeta))


# Each keeps a formula's value. The quick ones come first.
_SIMPLIFICATIONS = (
    sp.expand,
    lambda formula: sp.expand(sp.numer(sp.together(formula))),
    lambda formula: sp.expand(sp.numer(sp.together(sp.expand(_in_elementary_terms(formula))))),
    lambda formula: sp.simplify(_in_elementary_terms(formula)),
    lambda formula: sp.simplify(formula.rewrite(sp.exp)),
    _by_definition,
)


def is_zero(formula):
    return formula == 0 or any(simplification(formula) == 0 for simplification in _SIMPLIFICATIONS)
