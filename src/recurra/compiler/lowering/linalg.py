"""Solvers and factorisations of small matrices."""
