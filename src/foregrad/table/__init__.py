"""The operator table: schemas, and bodies that say what an operator computes."""
