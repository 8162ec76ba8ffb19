"""Random numbers that belong to an example, and not to the micro-batch or the device that it lands in.

hashing.py     the numbers: a hash of the seed, the step, the example, the place and the coordinates
draws.py       which example each value of a draw belongs to, and which place in the model it is
stand_ins.py   torch's random functions, rewritten on those numbers; attention.py has the attention's
keying.py      puts them in torch's place for one micro-batch, and notices any draw that gets past them
generators.py  the global generators, which such a draw comes from
"""
