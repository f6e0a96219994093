// Layer, RMS, group and batch normalisation of float32 and 16-bit floats. The statistics are sums in double precision
// of distances from a group's first element, so they neither overflow nor lose digits to a large mean.

// Deals the elements of a contiguous array to `count` groups in turn, `length` neighbours at a time.
struct Dealing {
    Index count, length;

    DEVICE Index owner(Index place) const { return place / length % count; }
    DEVICE Index place(Index group, Index i) const { return (i / length * count + group) * length + i % length; }
};

template <int N> struct Totals {
    double of[N];

    DEVICE Totals operator+(Totals other) const {
        for (int i = 0; i < N; i++) other.of[i] += of[i];
        return other;
    }
};

// A team for each group of `size` elements. With `splits` above 1, that many teams share a group, and the kernel is
// launched twice: first to leave each team's totals in `parts`, and then to add those up and go on.
struct Groups {
    Dealing dealing;
    Index size, splits;
    Team team;
    void *parts;
    Index has_parts;

    DEVICE Index group() const { return team.job(blockIdx.x / splits); }
    DEVICE bool is_leader() const { return group() < dealing.count && !team.member() && blockIdx.x % splits == 0; }

    template <class Visit> DEVICE void each(Visit visit) const {
        const Index mine = group(), end = mine < dealing.count ? size : 0;
        for (Index i = blockIdx.x % splits * team.size + team.member(); i < end; i += splits * team.size)
            visit(dealing.place(mine, i));
    }

    // The totals of `terms(place)` over this thread's group. False if they need the second launch.
    template <int N, class Terms> DEVICE bool add_up(Totals<N> &totals, Terms terms) const {
        Totals<N> *shared = (Totals<N> *)parts + group() * splits;
        const bool exists = group() < dealing.count;
        totals = {};
        if (!has_parts) each([&](Index place) { totals = totals + terms(place); });
        else for (Index i = team.member(); exists && i < splits; i += team.size) totals = totals + shared[i];
        totals = team.reduce(totals, Add());
        if (splits == 1 || has_parts) return true;
        if (exists && !team.member()) shared[blockIdx.x % splits] = totals;
        return false;
    }
};

// A weight or a bias, which may be missing, and may be float32 beside 16-bit floats.
struct Affine {
    const char *values;
    Index storage, itemsize;

    DEVICE float at(Index i, float missing) const {
        return values ? load_as<float>(values + i * itemsize, storage) : missing;
    }
};

struct Standard { double mean, scale; };

// What the forward and backward kernels share.
template <class T> struct Standardizing {
    Groups groups;
    Dealing weights;
    double eps;
    Index centred;
    const T *x;
    Affine weight;

    DEVICE double origin() const {
        const Index group = minimum(groups.group(), groups.dealing.count - 1);
        const float first = centred ? load(x + groups.dealing.place(group, 0)) : 0;
        return isfinite(first) ? first : 0;
    }

    // From totals that start with the distances and their squares. The mean is a distance from the origin too.
    DEVICE double mean(const double *totals) const { return centred ? totals[0] / groups.size : 0; }
    DEVICE double variance(const double *totals) const {
        return maximum(totals[1] / groups.size - mean(totals) * mean(totals), 0.0);
    }
};

template <class T> struct Normalize : Standardizing<T> {
    Affine bias;
    T *out;
    float *variances, *means, *rests;  // null unless wanted; a rest is what rounding took from a mean

    DEVICE void run() const {
        const double origin = this->origin();
        const auto distance = [&](Index place) { return load(this->x + place) - origin; };
        const auto terms = [&](Index place) { return Totals<2>{{distance(place), distance(place) * distance(place)}}; };
        Totals<2> totals;
        if (!this->groups.add_up(totals, terms)) return;
        const double mean = this->mean(totals.of), variance = this->variance(totals.of);
        const double scale = 1 / sqrt(variance + this->eps);
        this->groups.each([&](Index place) {
            const Index i = this->weights.owner(place);
            store(out + place, float((distance(place) - mean) * scale) * this->weight.at(i, 1) + bias.at(i, 0));
        });
        if (!means || !this->groups.is_leader()) return;
        const Index group = this->groups.group();
        const float rounded = origin + mean;
        variances[group] = variance, means[group] = rounded, rests[group] = (origin - rounded) + mean;
    }
};

template <class T> struct NormalizeBackward : Standardizing<T> {
    const T *grad;
    T *out;
    Standard *standards;

    DEVICE void run() const {
        const double origin = this->origin();
        const auto terms = [&](Index place) {
            const double distance = load(this->x + place) - origin;
            const double weighted = (double)load(grad + place) * this->weight.at(this->weights.owner(place), 1);
            return Totals<4>{{distance, distance * distance, weighted, weighted * distance}};
        };
        Totals<4> totals;
        if (!this->groups.add_up(totals, terms)) return;
        const double mean = this->mean(totals.of), scale = 1 / sqrt(this->variance(totals.of) + this->eps);
        const double shift = this->centred ? totals.of[2] / this->groups.size : 0;
        const double slope = (totals.of[3] - mean * totals.of[2]) / this->groups.size * scale * scale;
        this->groups.each([&](Index place) {
            const Totals<4> own = terms(place);
            store(out + place, (own.of[2] - shift - (own.of[0] - mean) * slope) * scale);
        });
        if (this->groups.is_leader()) standards[this->groups.group()] = {origin + mean, scale};
    }
};

// The gradients of the weight and the bias. Here a group is the elements that share a weight.
template <class T> struct AffineBackward {
    Groups groups;
    Dealing standardized;
    const T *x, *grad;
    const Standard *standards;
    float *to_weight, *to_bias;

    DEVICE void run() const {
        const auto terms = [&](Index place) {
            const Standard own = standards[standardized.owner(place)];
            const double g = load(grad + place);
            return Totals<2>{{g * (load(x + place) - own.mean) * own.scale, g}};
        };
        Totals<2> totals;
        if (groups.add_up(totals, terms) && groups.is_leader())
            to_weight[groups.group()] = totals.of[0], to_bias[groups.group()] = totals.of[1];
    }
};
