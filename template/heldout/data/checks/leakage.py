from heldout.data.checks import cheap_checks as cheap_checks
