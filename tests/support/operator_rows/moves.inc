// Moves and halos.
{"f8 c16", "any(5, 3)", "a", OURS(a.redistribute(std::vector(a.placements().size(), Shard(1))))},
{"f8", "any(5, 3)", "a * a", OURS(a * a.redistribute(std::vector(a.placements().size(), Partial())))},
{"f8 c16", "any(5, 3)", "np.roll(a, 2, 0) * a", OURS(shifted_product(a, 2, Periodic()))},
{"f8", "any(5, 3)", "np.pad(a, ((1, 0), (0, 0)), 'reflect')[:-1] * a", OURS(shifted_product(a, 1, Reflect()))},
{"f8 c16", "any(5, 3), any(3)", "np.tanh(np.sin(a) * b) * b", OURS(checkpoint([b](const auto& x) { return tanh(sin(x[0]) * b) * b; }, {a}))},
