extends: leaderboard-pacs
title: PACS, target by target
average: true
ranks: false
rows: [{tasks: [pacs]}]
