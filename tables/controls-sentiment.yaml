# Omits the methods that postdate the paper, which have fewer seeds.
extends: leaderboard-sentiment
title: "Swallowtail and its controls: sentiment"
methods: [linear, source-only, source-only-prepared, bnet, bnet-prepared, swallowtail]
