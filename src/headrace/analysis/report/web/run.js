// Builds the page of one run.
"use strict";
addCharts(data.charts, { results: byId("results"), training: byId("training"), speed: byId("speed") }, false);
addTimeline(byId("timeline"), data.usage);
if (data.answers) addAnswers(data.answers);
if (data.groups.length) addGroups(data.groups);
drawAll();
