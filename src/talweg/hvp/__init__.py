"""How one Hessian-vector product (HVP) is computed."""
