"""gencheck and its peers on real engines, healthy and faulty."""
