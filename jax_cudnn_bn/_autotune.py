def tuned(pass_, problem, options, site, device):
    return options
