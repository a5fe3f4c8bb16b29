"""Whole curvature jobs, timed against PyHessian, curvlinops and hessian-eigenthings."""
