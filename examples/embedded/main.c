/* Fits the model of reservoirs.py from two starting points at once, on two threads. */

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "reservoirs.h"

enum { DAYS = 365, PARAMETERS = 4, STEPS = 200 };

static double rain[DAYS], observed[DAYS];

typedef struct {
    double p[PARAMETERS], value, gradient[PARAMETERS];
    int status;
} Fit;

static void *fit(void *job) {
    Fit *own = (Fit *)job;
    size_t bytes = reservoirs_workspace_bytes(DAYS);
    void *workspace = malloc(bytes); /* one for each thread, used for every call */
    for (int step = 0; step <= STEPS; step++) {
        for (int i = 0; step && i < PARAMETERS; i++) own->p[i] *= own->gradient[i] > 0 ? 0.99 : 1.01;
        own->status = reservoirs_value_and_grad(DAYS, own->p, rain, observed, &own->value, own->gradient, workspace, bytes);
        if (own->status != RESERVOIRS_OK) break;
    }
    free(workspace);
    return NULL;
}

int main(void) {
    Fit fits[2] = {{{0.2, 0.3, 0.4, 12}, 0, {0}, 0}, {{0.6, 0.1, 0.2, 5}, 0, {0}, 0}};
    pthread_t threads[2];
    for (int day = 0; day < DAYS; day++) {
        rain[day] = day * 7 % 11 * (day % 5 == 0);
        observed[day] = 0.8 + 0.1 * rain[day];
    }
    for (int k = 0; k < 2; k++) if (pthread_create(&threads[k], NULL, fit, &fits[k])) return 1;
    for (int k = 0; k < 2; k++) pthread_join(threads[k], NULL);
    for (int k = 0; k < 2; k++) {
        if (fits[k].status != RESERVOIRS_OK) {
            fprintf(stderr, "%s\n", reservoirs_status_text(fits[k].status));
            return 1;
        }
        printf("p");
        for (int i = 0; i < PARAMETERS; i++) printf(" %.17g", fits[k].p[i]);
        printf(" misfit %.17g gradient", fits[k].value);
        for (int i = 0; i < PARAMETERS; i++) printf(" %.17g", fits[k].gradient[i]);
        printf("\n");
    }
    return 0;
}
